"""What a drafter proposes for one sequence."""

from collections.abc import Iterable, Iterator

ROOT = -1  # As a parent, this is the sequence's last token.


class Draft:
    """Tokens, as a chain or a tree. Parents come before their children.

    A confidence is the drafter's estimate that a token is right, given that its parent is right and that its
    earlier siblings are not.
    """

    def __init__(self, tokens: Iterable[int] = (), confidences: Iterable[float] = ()) -> None:
        self.tokens, self.confidences = list(tokens), list(confidences)
        self.parents = list(range(ROOT, len(self.tokens) - 1))
        self.runs = 0  # A network was run this often to make it.

    @property
    def is_chain(self) -> bool:
        return self.parents == list(range(ROOT, len(self.tokens) - 1))

    def add(self, token: int, confidence: float, parent: int) -> None:
        self.tokens.append(token)
        self.confidences.append(confidence)
        self.parents.append(parent)

    def judged(self, actual: list[int]) -> Iterator[tuple[int, bool]]:
        """Yield the index of each token that `actual` puts to the test, and whether it was right."""
        node, depth = ROOT, 0
        for index, parent in enumerate(self.parents):
            if parent == node and depth < len(actual):
                yield index, (is_hit := self.tokens[index] == actual[depth])
                if is_hit:
                    node, depth = index, depth + 1
