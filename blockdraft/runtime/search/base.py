"""What the step needs from a search."""

from typing import Protocol

from blockdraft.engines.rows import Scores, Tree
from blockdraft.runtime.search.sequence import Sequence


class Search(Protocol):
    sequence: Sequence  # This is streamed. The search is over when it has a `finish_reason`.
    hypotheses: list[Sequence]  # These are then the results, the best first. Until then it is `[sequence]`.

    def expand(self, draft: Tree, max_width: int) -> Tree:
        """Return the tree to score next, with its rule lists. The draft's root is the last token."""

    def advance(self, scores: Scores) -> list[int]:
        """Extend the hypotheses by the scores of that tree. Return the nodes to keep in the cache."""
