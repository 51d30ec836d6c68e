from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from blockdraft.engines.drafts import Acceptance, DraftPlan

_Arrays = Mapping[str, NDArray[Any]]

LONG_SOURCE: int

def instruction_sets() -> list[str]: ...

class Pool:
    def __init__(self, threads: int, /) -> None: ...

class Row:
    def __init__(self, source_ids: list[int], /) -> None: ...
    def move_slots(self, moves: list[tuple[int, int]], /) -> None: ...

class Program:
    """It also has a method to add each kind of `Operation`."""

    weight_counts: list[int]
    cross_cache_size: int
    is_screening: bool
    def __init__(
        self, pool: Pool, instruction_set: str, bits: int | None = None, screens: bool = True
    ) -> None: ...
    def maps(self, content: NDArray[Any], descriptor: int, /) -> None: ...
    def trim(self) -> None: ...
    def encode(self, rows: list[Row], states: _Arrays, /) -> None: ...
    def decode(
        self,
        rows: list[Row],
        blocks: list[list[int]],
        starts: list[int],
        paths: list[list[bytes]],
        inputs: _Arrays,
        outputs: _Arrays,
        /,
    ) -> None: ...
    def draft(
        self,
        rows: list[Row],
        plans: list[DraftPlan],
        acceptances: list[Acceptance],
        candidates: int,
        vocabulary: int,
        temperature: float,
        /,
    ) -> list[tuple[Any, ...]]: ...
