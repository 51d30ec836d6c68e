"""What the step needs from a search."""

from typing import Protocol

from blockdraft.runtime.model.tree import Tree
from blockdraft.runtime.model.verifier import Scores
from blockdraft.runtime.results import FinishReason
from blockdraft.runtime.search.sequence import Sequence


class Search(Protocol):
    sequence: Sequence  # the hypothesis that is drafted for, streamed and returned
    finish_reason: FinishReason | None

    def expand(self, draft: Tree) -> Tree:
        """The tree to score next, with its rule lists. The draft's root is the sequence's last token."""

    def advance(self, scores: Scores) -> list[int]:
        """Extend the hypotheses by the scores of that tree. Returns the nodes to keep in the cache."""
