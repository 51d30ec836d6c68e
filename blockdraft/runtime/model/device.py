"""A cached model on a GPU. Every buffer is allocated once, for the largest shape, and never moves."""

from bisect import bisect_left
from itertools import islice, product

import numpy as np

from blockdraft.bundle import contract
from blockdraft.engines.base import DeviceArray, Engine
from blockdraft.engines.cuda import Device
from blockdraft.engines.limits import buckets
from blockdraft.engines.transfers import Transfers
from blockdraft.runtime.model.cached_model import (
    Arrays,
    States,
    block_inputs,
    cache_axes,
    declared,
    source_inputs,
)

WARM_SHAPES = 48  # of each graph, the smallest batches first
_CHAIN_BYTES = 1 << 18  # of pinned memory, for the steps of a chain

Views = dict[str, DeviceArray]


class _Graph:
    """An engine, with a buffer for each of its tensors."""

    def __init__(self, engine: Engine, device: Device, axes: dict[str, int]) -> None:
        self.engine, self._axes = engine, axes
        self._tensors = {**engine.inputs, **engine.outputs}
        self.buffers: Views = {}
        for name, tensor in self._tensors.items():
            if name not in self.buffers:
                self.buffers[name] = device.allocate(tensor.sized(axes), tensor.dtype)
            if contract.updated(name) in engine.outputs:
                self.buffers[contract.updated(name)] = self.buffers[name]
        self._views: dict[tuple[int, ...], Views] = {}
        self._bound: Views | None = None

    def views(self, batch: int, source: int, block: int = 1) -> Views:
        if (key := (batch, source, block)) not in self._views:
            axes = self._axes | {"batch": batch, "source": source, "block": block}
            self._views[key] = {
                name: self.buffers[name].view(it.sized(axes)) for name, it in self._tensors.items()
            }
        return self._views[key]

    def bind(self, batch: int, source: int, block: int = 1) -> Views:
        if (views := self.views(batch, source, block)) is not self._bound:
            self.engine.bind(
                *({name: views[name] for name in it} for it in (self.engine.inputs, self.engine.outputs))
            )
            self._bound = views
        return views


class DeviceModel:
    """The encoder writes its own buffers, from which rows are copied into the decoder's on the device."""

    def __init__(self, encoder: Engine, decoder: Engine, device: Device, axes: dict[str, int]) -> None:
        self.encoder, self.decoder = encoder, decoder
        self._device, self._axes = device, axes
        self._encoder, self._decoder = _Graph(encoder, device, axes), _Graph(decoder, device, axes)
        self._cross, self._own = cache_axes(decoder, "source"), cache_axes(decoder, "capacity")
        self._buckets = {axis: buckets(axis, axes[axis]) for axis in ("source", "block")}
        buffers = [*self._encoder.buffers.values(), *self._decoder.buffers.values()]
        crossing = sum(it.nbytes for it in buffers if it.dtype == np.int64)  # scores are fewer bytes than ids
        self._transfers = Transfers(device, 2 * crossing + _CHAIN_BYTES)
        batches, sources = range(1, axes["batch"] + 1), self._buckets["source"]
        for graph, blocks in ((self._encoder, [1]), (self._decoder, self._buckets["block"])):
            for shape in islice(product(batches, sources, blocks), WARM_SHAPES):
                graph.bind(*shape)
                graph.engine.warm_up()
        self.reset()

    def reset(self) -> None:
        self._transfers.finish()
        for buffer in {*self._encoder.buffers.values(), *self._decoder.buffers.values()}:
            self._device.zero(buffer)
        self._sources: list[list[int]] = []
        self._width = self._buckets["source"][0]  # of the rows of the cross-attention cache
        self._sources_sent = False

    def add(self, sources: list[list[int]], given: list[States | None] | None = None) -> list[States | None]:
        live, rows = len(self._sources), len(self._sources) + len(sources)
        if (width := self._bucket("source", max(map(len, self._sources + sources)))) != self._width:
            self._lay_out(width)
        self._sources += sources
        self._sources_sent = False
        encoded = self._encoder.bind(len(sources), self._bucket("source", max(map(len, sources))))
        self._send(encoded, declared(self.encoder, source_inputs(sources)))
        for row, states in enumerate(given or () if contract.VERIFIER_STATES in encoded else ()):
            assert isinstance(states, DeviceArray)
            self._device.copy(encoded[contract.VERIFIER_STATES].rows(row, row + 1), states)
        self.encoder.run()
        cache = self._decoder.views(rows, width)
        for name, axis in self._cross.items():
            self._device.copy(cache[name].rows(live, rows), encoded[name], axis)
        if (output := encoded.get(contract.ENCODER_STATES)) is None:
            return [None] * len(sources)
        # Good until the next `add`, and drafters take them in the same step.
        return [output.rows(row, row + 1).view((len(it), output.shape[-1])) for row, it in enumerate(sources)]

    def remove(self, row: int, *, failed: bool = False) -> None:
        last = len(self._sources) - 1
        cache = self._decoder.views(last + 1, self._width)
        for name in (*self._cross, *self._own) if row != last else ():
            self._device.copy(cache[name].rows(row, row + 1), cache[name].rows(last, last + 1))
        self._sources[row] = self._sources[last]
        self._sources.pop()
        self._sources_sent = False
        if failed:  # masks hide any finite value, but a failed row may have left others
            self._lay_out(self._width, wipe=True)
            for name in self._own:
                self._device.zero(self._decoder.buffers[name].rows(last, self._axes["batch"]))

    def run(self, blocks: list[list[int]], positions: list[int], inputs: Arrays, outputs: Arrays) -> None:
        self.run_chain(blocks, positions, inputs, [outputs])

    def run_chain(
        self, blocks: list[list[int]], positions: list[int], inputs: Arrays, steps: list[Arrays]
    ) -> None:
        """As `run`, for a drafter: each further step takes the last one's best token, on the device."""
        rows, width = len(blocks), self._bucket("block", max(map(len, blocks)))
        ends = np.add(positions, [len(block) for block in blocks])
        # Backends differ on writes past the cache, and some are silent, so none may happen.
        reach = max(max(positions) + width, ends.max() + len(steps) - 1)
        assert reach <= self._axes["capacity"] or not self._own
        sources = {} if self._sources_sent else source_inputs(self._sources)
        inputs = {**block_inputs(blocks, positions), **inputs, **sources}
        for step, outputs in enumerate(steps):
            views = self._decoder.bind(rows, self._width, 1 if step else width)
            if step:
                self._device.copy(views[contract.TOKENS], views[contract.BEST_IDS], axis=1)
                inputs = {contract.POSITIONS: ends + step - 1, contract.READS: np.zeros((rows, 1), np.int64)}
            self._send(views, declared(self.decoder, inputs))
            self.decoder.run()
            for name, target in outputs.items():
                self._transfers.fetch(target, views[name])
        self._sources_sent = True
        self._transfers.finish()

    def _lay_out(self, width: int, *, wipe: bool = False) -> None:
        """Give the live rows another source length, by way of the encoder's buffers."""
        if live := len(self._sources):
            before, after = self._decoder.views(live, self._width), self._decoder.views(live, width)
            spare = self._encoder.views(live, self._width)
        for name, axis in self._cross.items():
            if live:
                self._device.copy(spare[name], before[name])
            if wipe:
                self._device.zero(self._decoder.buffers[name])
            if live:
                self._device.copy(after[name], spare[name], axis)
        self._width = width

    def _send(self, views: Views, inputs: Arrays) -> None:
        for name, values in inputs.items():
            self._transfers.send(views[name], values)

    def _bucket(self, axis: str, size: int) -> int:
        return self._buckets[axis][bisect_left(self._buckets[axis], size)]
