"""Drafters guess what the verifier will say next. A wrong guess costs time and changes nothing."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from blockdraft.runtime.search.sequence import Sequence


class Drafter(Protocol):
    def draft(self, batch: list["Sequence"], limits: list[int]) -> list[list[int]]:
        """For each sequence, at most `limit` tokens to follow its `tokens`: a list, or a `Draft`."""


class Draft(list[int]):
    """Tokens, with the drafter's estimate that each is right once those before it are."""

    def __init__(self, tokens: Iterable[int] = (), confidences: Iterable[float] = ()) -> None:
        super().__init__(tokens)
        self.confidences = list(confidences)
