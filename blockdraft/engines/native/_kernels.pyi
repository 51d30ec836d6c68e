from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

_Arrays = Mapping[str, NDArray[Any]]

def instruction_sets() -> list[str]: ...

class Pool:
    def __init__(self, threads: int, /) -> None: ...

class Row:
    def __init__(self, source_ids: list[int], /) -> None: ...
    def move_slots(self, moves: list[tuple[int, int]], /) -> None: ...

class Program:
    """It also has a method to add each kind of `Operation`."""

    weight_count: int
    weight_bytes: int
    def __init__(self, pool: Pool, instruction_set: str, quantises: bool = False) -> None: ...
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
