"""A cached model on the CPU. Its buffers grow as needed, since there padding costs time."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockdraft.bundle import contract
from blockdraft.engines.base import Engine
from blockdraft.runtime.model.cached_model import (
    Arrays,
    States,
    block_inputs,
    cache_axes,
    declared,
    source_inputs,
)
from blockdraft.runtime.model.encoder_runs import encoder_runs
from blockdraft.runtime.model.kv_buffers import KVBuffers

FIRST_CAPACITY = 32  # it follows the longest row, since attention costs what the capacity costs
_PATIENCE = 4  # passes with capacity to spare before it shrinks, which copies the cache


class HostModel:
    def __init__(self, encoder: Engine, decoder: Engine) -> None:
        self.encoder, self.decoder = encoder, decoder
        self.reset()

    def reset(self) -> None:
        values = self.decoder.inputs[contract.cross_cache(0)[1]]
        self._cross, self._own = (
            KVBuffers(cache_axes(self.decoder, it), int(values.shape[1]), values.width, values.dtype)
            for it in ("source", "capacity")
        )
        self._sources: list[list[int]] = []
        self._roomy_passes = 0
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
        offered = [None] * live + (given or [None] * len(sources))
        runs = encoder_runs(self.encoder, list(map(len, self._sources)), live)
        return [it for run in runs for it in self._encode(run, offered[run.start : run.stop])]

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
        # Binding costs more than copying, so small tensors keep their buffers while their shapes last.
        bound = self._small
        for name, values in (*block_inputs(blocks, positions).items(), *inputs.items()):
            if name in bound and bound[name].shape == values.shape:
                bound[name][...] = values
            elif name in self.decoder.inputs:
                bound[name] = values.copy()
                self.decoder.bind({name: bound[name]}, {})
        for name, target in outputs.items():
            if name not in bound or bound[name].shape != target.shape:
                bound[name] = np.empty_like(target)
                self.decoder.bind({}, {name: bound[name]})
        self.decoder.run()
        for name, target in outputs.items():
            target[...] = bound[name]

    def _encode(self, rows: range, given: list[States | None]) -> list[States | None]:
        sources = self._sources[rows.start : rows.stop]
        inputs, longest = source_inputs(sources), max(map(len, sources))
        window = self._cross.window(rows, longest)
        outputs = {
            name: it if it.flags.c_contiguous else np.empty(it.shape, it.dtype) for name, it in window.items()
        }
        if states := self.encoder.outputs.get(contract.ENCODER_STATES):
            outputs[contract.ENCODER_STATES] = np.empty((len(rows), longest, states.width), np.float32)
        if wanted := self.encoder.inputs.get(contract.VERIFIER_STATES):
            inputs[contract.VERIFIER_STATES] = np.zeros((len(rows), longest, wanted.width), np.float32)
            for target, source, own in zip(inputs[contract.VERIFIER_STATES], sources, given, strict=True):
                target[: len(source)] = own
        self.encoder.bind(declared(self.encoder, inputs), outputs)
        self.encoder.run()
        self.encoder.unbind()
        for name, target in window.items():
            if outputs[name] is not target:
                target[...] = outputs[name]
        return [
            outputs[contract.ENCODER_STATES][at, : len(it)] if states else None
            for at, it in enumerate(sources)
        ]

    def _reserve(self, length: int) -> None:
        """Backends differ on writes past the cache, and some are silent, so none may happen."""
        enough = max(math.ceil(1.25 * length / 8) * 8, FIRST_CAPACITY)
        self._roomy_passes = self._roomy_passes + 1 if enough <= 0.75 * self._own.length else 0
        if length > self._own.length or self._roomy_passes > _PATIENCE:
            self._unbind()
            self._own.resize(self._own.rows, enough, len(self._sources))

    def _bind_cache(self, rows: int) -> None:
        own = {name: array[:rows] for name, array in self._own.arrays.items()}
        cross = {name: array[:rows] for name, array in self._cross.arrays.items()}
        sources = declared(self.decoder, source_inputs(self._sources, self._cross.length))
        self.decoder.bind(
            {**own, **cross, **sources}, {contract.updated(name): it for name, it in own.items()}
        )
        self._cache_bound = True

    def _unbind(self) -> None:
        self.decoder.unbind()
        self._cache_bound = False
        self._small: dict[str, NDArray[Any]] = {}
