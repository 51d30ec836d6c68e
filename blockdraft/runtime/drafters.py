"""Drafters guess what the verifier will say next. A wrong guess costs time and changes nothing."""

from typing import Protocol

from blockdraft.errors import OptionError
from blockdraft.runtime.sequence import Sequence


class Drafter(Protocol):
    def draft(self, batch: list[Sequence], limits: list[int]) -> list[list[int]]:
        """For each sequence, at most `limit` tokens to follow its `tokens`."""


class CopyDrafter:
    def draft(self, batch: list[Sequence], limits: list[int]) -> list[list[int]]:
        return [[] for it in batch]


_COPY = CopyDrafter()


def choose_drafter(choice: str | Drafter) -> Drafter | None:
    if choice == "model":
        raise OptionError("This bundle has no trained drafter. Use --drafter auto, copy or none.")
    if isinstance(choice, str):
        return None if choice == "none" else _COPY
    return choice
