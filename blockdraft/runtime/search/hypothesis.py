"""A node in the trie of a beam search: an output so far, which is live, guessed or finished."""

from dataclasses import dataclass, field
from itertools import compress, count
from operator import ne

from blockdraft.results import TokenLogprob


@dataclass(eq=False, slots=True)
class Hypothesis:
    tokens: list[int]  # from the decoder's start token on
    parent: "Hypothesis | None" = None
    score: float = 0.0  # the sum of log-probabilities after the rules, once it is live
    drafted: bool = False  # whether it was scored before it was live
    logprob: TokenLogprob | None = None  # of its last token, if those are wanted
    children: dict[int, "Hypothesis"] = field(default_factory=dict)
    # Once a pass has scored it:
    candidates: dict[int, float] | None = None  # next tokens and their log-probabilities, descending
    logprobs: dict[int, TokenLogprob] = field(default_factory=dict)  # of those tokens
    index: int = 0  # in the cache or in the tree, as `Tree.parents` counts

    def child(self, token: int) -> "Hypothesis":
        if token not in self.children:
            self.children[token] = Hypothesis([*self.tokens, token], self)
        return self.children[token]

    def ancestry(self, start: int) -> list["Hypothesis"]:
        """Those that end at `tokens[start]` and after."""
        path: list[Hypothesis] = []
        node: Hypothesis | None = self
        while node is not None and len(node.tokens) > start:
            path.append(node)
            node = node.parent
        return path[::-1]


def shared_length(first: list[int], second: list[int]) -> int:
    """Of their common prefix."""
    differences = compress(count(), map(ne, first, second))
    return next(differences, min(len(first), len(second)))
