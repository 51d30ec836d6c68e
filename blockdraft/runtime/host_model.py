"""A cached model on the CPU. Its buffers grow as needed, since there padding costs time."""

import numpy as np

from blockdraft.bundle import tensors
from blockdraft.engines.base import Engine
from blockdraft.runtime.cache import KVBuffers
from blockdraft.runtime.cached_model import Arrays, States, block_inputs, cache_axes, declared, source_inputs

FIRST_CAPACITY = 32  # doubled as needed, since attention costs what the capacity costs


class HostModel:
    def __init__(self, encoder: Engine, decoder: Engine) -> None:
        self.encoder, self.decoder = encoder, decoder
        self.reset()

    def reset(self) -> None:
        values = self.decoder.inputs[tensors.cross_cache(0)[1]]
        self._cross, self._own = (
            KVBuffers(cache_axes(self.decoder, it), int(values.shape[1]), values.width, values.dtype)
            for it in ("source", "capacity")
        )
        self._sources: list[list[int]] = []
        self._unbind()

    def add(self, sources: list[list[int]], given: list[States | None] | None = None) -> list[States | None]:
        live = len(self._sources)
        self._sources += sources
        rows, longest = len(self._sources), max(map(len, self._sources))
        self._unbind()
        # Resizing copies the live rows, so a little padding is worth keeping.
        if not live or rows > self._cross.rows or not longest <= self._cross.length <= 1.25 * longest:
            self._cross.resize(rows, longest, live)
        if not live or rows > self._own.rows:
            self._own.resize(rows, self._own.length if live else FIRST_CAPACITY, live)
        return [self._encode(row, given[row - live] if given else None) for row in range(live, rows)]

    def remove(self, row: int, *, failed: bool = False) -> None:
        last = len(self._sources) - 1
        for buffers in (self._cross, self._own):
            if row != last:
                buffers.move(last, row)
            elif failed:
                buffers.wipe(row)
        self._sources[row] = self._sources[last]
        self._sources.pop()
        self._unbind()

    def run(self, blocks: list[list[int]], positions: list[int], inputs: Arrays, outputs: Arrays) -> None:
        self._reserve(max(positions) + max(map(len, blocks)))
        if not self._cache_bound:
            self._bind_cache(len(blocks))
        self.decoder.bind(declared(self.decoder, {**block_inputs(blocks, positions), **inputs}), outputs)
        self.decoder.run()

    def _encode(self, row: int, given: States | None) -> States | None:
        """Each source is encoded alone: on a CPU that costs about as much a token, and none is padding."""
        source = self._sources[row]
        window = self._cross.window(row, len(source))
        outputs = {
            name: it if it.flags.c_contiguous else np.empty(it.shape, it.dtype) for name, it in window.items()
        }
        if states := self.encoder.outputs.get(tensors.ENCODER_STATES):
            outputs[tensors.ENCODER_STATES] = np.empty((1, len(source), states.width), np.float32)
        inputs = source_inputs([source])
        if isinstance(given, np.ndarray):
            inputs[tensors.VERIFIER_STATES] = given[None]
        self.encoder.bind(declared(self.encoder, inputs), outputs)
        self.encoder.run()
        self.encoder.unbind()
        for name, target in window.items():
            if outputs[name] is not target:
                target[...] = outputs[name]
        return outputs[tensors.ENCODER_STATES][0] if states else None

    def _reserve(self, length: int) -> None:
        """Backends differ on writes past the cache, and some are silent, so none may happen."""
        capacity = self._own.length
        while capacity < length:
            capacity *= 2
        if capacity != self._own.length:
            self._unbind()
            self._own.resize(self._own.rows, capacity, len(self._sources))

    def _bind_cache(self, rows: int) -> None:
        own = {name: array[:rows] for name, array in self._own.arrays.items()}
        cross = {name: array[:rows] for name, array in self._cross.arrays.items()}
        sources = declared(self.decoder, source_inputs(self._sources, self._cross.length))
        self.decoder.bind(
            {**own, **cross, **sources}, {tensors.updated(name): it for name, it in own.items()}
        )
        self._cache_bound = True

    def _unbind(self) -> None:
        self.decoder.unbind()
        self._cache_bound = False
