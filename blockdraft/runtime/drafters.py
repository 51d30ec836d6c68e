"""Drafters guess what the verifier will say next. A wrong guess costs time and changes nothing."""

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from blockdraft.runtime.sequence import Sequence


class Drafter(Protocol):
    def draft(self, batch: list["Sequence"], limits: list[int]) -> list[list[int]]:
        """For each sequence, at most `limit` tokens to follow its `tokens`."""
