"""An encoder, a decoder, and the KV cache that is bound between them: a verifier, or a drafter."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from blockdraft.bundle import contract
from blockdraft.engines.base import DeviceArray, Engine

Arrays = Mapping[str, NDArray[Any]]
States = NDArray[np.float32] | DeviceArray  # an encoder's output for one source: [source, width]


class CachedModel(Protocol):
    """The graphs say which buffers they need, and each is given only the inputs that it declares."""

    encoder: Engine
    decoder: Engine

    def reset(self) -> None:
        """Drop every row, and whatever the buffers held."""

    def add(self, sources: list[list[int]], given: list[States | None] | None = None) -> list[States | None]:
        """Encode sources into new rows, after the live ones. A drafter is `given` the verifier's states."""

    def remove(self, row: int, *, failed: bool = False) -> None:
        """Free a row. The last row takes its place."""

    def run(self, blocks: list[list[int]], positions: list[int], inputs: Arrays, outputs: Arrays) -> None:
        """Write each row's block into the cache at its position, and fill `outputs`."""


def padded(rows: list[list[int]], width: int | None = None) -> NDArray[np.int64]:
    """Short rows repeat their last item, which is always a valid id or index."""
    width = width or max(map(len, rows))
    return np.array([row + row[-1:] * (width - len(row)) for row in rows], np.int64)


def source_inputs(sources: list[list[int]], width: int | None = None) -> dict[str, NDArray[Any]]:
    lengths = np.array([len(source) for source in sources], np.int64)
    return {contract.SOURCE_IDS: padded(sources, width), contract.SOURCE_LENGTHS: lengths}


def block_inputs(blocks: list[list[int]], positions: list[int]) -> dict[str, NDArray[Any]]:
    return {contract.TOKENS: padded(blocks), contract.POSITIONS: np.array(positions, np.int64)}


def declared(engine: Engine, inputs: Arrays) -> Arrays:
    return {name: buffer for name, buffer in inputs.items() if name in engine.inputs}


def cache_axes(decoder: Engine, length: str) -> dict[str, int]:
    """The decoder's KV inputs that grow along `length`, `source` or `capacity`, and where that axis is."""
    return {
        name: it.shape.index(length)
        for name, it in decoder.inputs.items()
        if len(it.shape) == 4 and length in it.shape
    }
