"""What an engine takes and gives when it grows whole drafts itself. `DraftBuilder` describes the terms."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from blockdraft.engines.rows import Row

# This takes a path, the best next tokens and their probabilities, and returns the children that rules allow.
Allowed = Callable[[list[int], list[int], list[float]], list[tuple[int, float]]]


class Acceptance(NamedTuple):
    odds_factor: float  # This times a drafter's odds gives the odds that a token is accepted.
    floor: float  # A branch needs at least this path probability.
    threshold: float  # The rows that share this stop once their path probabilities sum to less.


class DraftPlan(NamedTuple):
    path: list[int]
    start: int  # So many of the path's tokens are in the row's cache.
    room: int
    acceptance: int  # This is an index. With -1, confidences are taken as they are, and it fills its room.
    branching: bool
    final_tokens: Sequence[int]
    allowed: Allowed | None  # This is None if no rule acts on the draft.


class GrownDraft(NamedTuple):
    tokens: list[int]
    confidences: list[float]
    parents: list[int]
    runs: int
    prob: float  # This is NaN if the drafter's scores were not finite.
    cached: list[int]  # These tokens are now in the row's cache.


class DraftGrower(Protocol):
    def __call__(
        self, rows: list[Row], plans: list[DraftPlan], acceptances: list[Acceptance], /
    ) -> list[GrownDraft]: ...


class SelfDrafter(Protocol):
    """The verifier's decoder in 4 bits. It runs on the verifier's own rows."""

    def price(self, rows: int, source_tokens: int) -> float:
        """Return the time of one run, in plain passes of the verifier over the same rows."""

    def is_ready(self) -> bool:
        """Return whether it can draft without a wait. If not, start to pack its weights."""

    def prepare(self) -> None:
        """Wait until its weights are packed."""

    def grow(
        self, rows: list[Row], plans: list[DraftPlan], acceptances: list[Acceptance]
    ) -> list[GrownDraft]:
        """Grow a draft for each row."""
