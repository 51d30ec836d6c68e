"""The model itself: two engines, and the KV cache that is bound between them."""

import numpy as np
from numpy.typing import NDArray

from blockdraft.bundle import tensors
from blockdraft.bundle.manifest import Manifest
from blockdraft.engines.base import Engine
from blockdraft.runtime.cache import KVBuffers
from blockdraft.runtime.rules import RuleLists

FIRST_CAPACITY = 32  # doubled as needed, since attention costs what the capacity costs


class Verifier:
    def __init__(self, manifest: Manifest, encoder: Engine, decoder: Engine) -> None:
        self._model = manifest.model
        self._penalises = manifest.rules.repetition_penalty != 1
        self._encoder, self._decoder = encoder, decoder
        self.reset()

    def reset(self) -> None:
        """Drop every row, and every buffer with whatever it held."""
        model = self._model
        cross: dict[str, int] = {}  # the axis that each buffer grows along
        own: dict[str, int] = {}
        for layer in range(model.decoder_layers):
            cross |= dict(zip(tensors.cross_cache(layer), (3, 2), strict=True))
            own |= dict.fromkeys(tensors.self_cache(layer), 2)
        self._cross = KVBuffers(cross, model.decoder_heads, model.head_size)
        self._own = KVBuffers(own, model.decoder_heads, model.head_size)
        self._source_lengths: list[int] = []
        self._unbind()

    def add(self, sources: list[list[int]]) -> None:
        """Encode sources into new rows, after the live ones."""
        live = len(self._source_lengths)
        self._source_lengths += map(len, sources)
        rows, longest = len(self._source_lengths), max(self._source_lengths)
        self._unbind()
        # Resizing copies the live rows, so a little padding is worth keeping.
        if not live or rows > self._cross.rows or not longest <= self._cross.length <= 1.25 * longest:
            self._cross.resize(rows, longest, live)
        if not live or rows > self._own.rows:
            self._own.resize(rows, self._own.length if live else FIRST_CAPACITY, live)
        for row, source in enumerate(sources, live):
            self._encode(source, row)

    def remove(self, row: int, *, failed: bool = False) -> None:
        """Free a row. The last row takes its place."""
        last = len(self._source_lengths) - 1
        for buffers in (self._cross, self._own):
            if row != last:
                buffers.move(last, row)
            elif failed:
                buffers.wipe(row)
        self._source_lengths[row] = self._source_lengths[last]
        self._source_lengths.pop()
        self._unbind()

    def score(
        self, blocks: list[list[int]], positions: list[int], rules: list[RuleLists]
    ) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Write each row's block into the cache at its position; return the best tokens to follow each."""
        rows, width, spare = len(blocks), max(map(len, blocks)), self._model.target_vocabulary
        self._reserve(max(positions) + width)
        if not self._cache_bound:
            self._bind_cache(rows)
        inputs = {
            tensors.TOKENS: np.array(
                [block + block[-1:] * (width - len(block)) for block in blocks], np.int64
            ),
            tensors.POSITIONS: np.array(positions, np.int64),
            tensors.BANNED: _pad([it.banned for it in rules], width, spare),
        }
        if self._penalises:
            inputs[tensors.PENALISED] = _pad([it.penalised for it in rules], width, spare)
        ids = np.empty((rows, width, self._model.candidates), np.int64)
        scores = np.empty(ids.shape, np.float32)
        self._decoder.bind(inputs, {tensors.BEST_IDS: ids, tensors.BEST_SCORES: scores})
        self._decoder.run()
        return ids, scores

    def _encode(self, source: list[int], row: int) -> None:
        """Each source is encoded alone: on a CPU that costs about as much a token, and none is padding."""
        window = self._cross.window(row, len(source))
        outputs = {
            name: it if it.flags.c_contiguous else np.empty(it.shape, it.dtype) for name, it in window.items()
        }
        inputs = {
            tensors.SOURCE_IDS: np.array([source], np.int64),
            tensors.SOURCE_LENGTHS: np.array([len(source)], np.int64),
        }
        self._encoder.bind(inputs, outputs)
        self._encoder.run()
        self._encoder.unbind()
        for name, target in window.items():
            if outputs[name] is not target:
                target[...] = outputs[name]

    def _reserve(self, length: int) -> None:
        """Backends differ on writes past the cache, and some are silent, so none may happen."""
        capacity = self._own.length
        while capacity < length:
            capacity *= 2
        if capacity != self._own.length:
            self._unbind()
            self._own.resize(self._own.rows, capacity, len(self._source_lengths))

    def _bind_cache(self, rows: int) -> None:
        own = {name: array[:rows] for name, array in self._own.arrays.items()}
        cross = {name: array[:rows] for name, array in self._cross.arrays.items()}
        lengths = {tensors.SOURCE_LENGTHS: np.array(self._source_lengths, np.int64)}
        self._decoder.bind(
            {**own, **cross, **lengths}, {tensors.updated(name): it for name, it in own.items()}
        )
        self._cache_bound = True

    def _unbind(self) -> None:
        self._decoder.unbind()
        self._cache_bound = False


def _pad(lists: list[list[list[int]]], width: int, filler: int) -> NDArray[np.int64]:
    longest = max((len(ids) for row in lists for ids in row), default=0)
    padded = np.full((len(lists), width, max(longest, 1)), filler, np.int64)
    for row, positions in enumerate(lists):
        for position, ids in enumerate(positions):
            padded[row, position, : len(ids)] = ids
    return padded
