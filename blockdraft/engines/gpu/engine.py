"""The engine of every GPU backend. A pass, or a whole draft, is one launch of a CUDA graph and one wait."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockdraft.bundle import contract, formats
from blockdraft.bundle.manifest import Manifest
from blockdraft.engines.base import Arrays, Blocks, Capabilities, Engine
from blockdraft.engines.costs import GPU_ROOFLINE
from blockdraft.engines.gpu.buffers import GraphBuffers, Shaped
from blockdraft.engines.gpu.cuda import Device
from blockdraft.engines.gpu.graph import DeviceArray, DeviceGraph, Enqueue
from blockdraft.engines.gpu.graph_cache import GraphCache
from blockdraft.engines.gpu.limits import Limits, Role, buckets
from blockdraft.engines.gpu.transfers import read_leading, write_padded
from blockdraft.engines.padding import block_inputs, cache_axes, source_inputs, tree_inputs
from blockdraft.engines.rows import Features, Row


@dataclass(frozen=True)
class Gpu:
    """What the verifier and the drafter share."""

    device: Device
    limits: Limits
    graphs: GraphCache
    plainer_build: str | None = None  # This command builds engines to try if these give wrong answers.


class GpuEngine(Engine):
    """`rows[i]` owns row i of every buffer, so the batch is a contiguous slice of each.

    The encoder writes its own buffers, from which rows are copied into the decoder's on the device.
    """

    encoder: DeviceGraph
    decoder: DeviceGraph

    def __init__(
        self, encoder: DeviceGraph, decoder: DeviceGraph, manifest: Manifest, gpu: Gpu, role: Role
    ) -> None:
        super().__init__(encoder, decoder, manifest.model)
        axes = gpu.limits.axes(manifest, role)
        self.capabilities = Capabilities(
            roofline=GPU_ROOFLINE,
            max_source_tokens=gpu.limits.max_source_tokens,
            source_bytes=lambda tokens: 0,  # All memory is allocated at load.
            max_rows=axes["batch"],
            max_width=gpu.limits.max_block_size + 1,
            max_new_tokens=gpu.limits.max_new_tokens,
            max_candidates=contract.MAX_CANDIDATES,
            takes_any_bans=False,
            encodes_concurrently=False,
            exact_on_branches=formats.has_full_verifier(manifest),
            runs_chains=True,
        )
        self.rows: list[Row] = []
        self._device, self._graphs, self._axes = gpu.device, gpu.graphs, axes
        steps = axes["block"] if contract.READS in decoder.inputs else 1  # A drafter's chain has several.
        self._encoder = GraphBuffers(encoder, gpu.device, axes)
        self._decoder = GraphBuffers(decoder, gpu.device, axes, steps)
        self._offsets = np.arange(steps)[:, None]
        self._cross, self._own = cache_axes(decoder, "source"), cache_axes(decoder, "capacity")
        self._buckets = {axis: buckets(axis, axes[axis]) for axis in ("source", "block", "window")}
        if manifest.speech:  # Every window has the same length.
            self._buckets["source"] = [axes["source"]]
        if not any("window" in tensor.shape for tensor in decoder.inputs.values()):
            self._buckets["window"] = [axes["capacity"]]
        fetched = [self._decoder.resident[name] for name in decoder.outputs if name in self._decoder.resident]
        if states := self._encoder.resident.get(contract.ENCODER_STATES):
            fetched.append(states.rows(0, 1))
        size = max((array.nbytes for array in fetched if len(array.shape) < 4), default=1)
        self._pinned = gpu.device.allocate_pinned(size)
        self.reset()

    def reset(self) -> None:
        self.rows.clear()
        self._device.synchronise()
        for buffer in {*self._encoder.resident.values(), *self._decoder.resident.values()}:
            self._device.zero(buffer)
        self._source_width = self._buckets["source"][0]  # Every row of the cross-attention cache has this.
        self._sources: Arrays | None = None  # These inputs of the decoder change only with the rows.
        self._chain_has_sources = False  # Whether a chain's later steps have been given them.
        self._encoded_at = -1  # The device had been synchronised this often at the last encoding.

    def encode(self, rows: Sequence[Row]) -> list[Features | None]:
        live, lengths = len(self.rows), [row.source.length for row in (*self.rows, *rows)]
        if (width := self._bucket("source", max(lengths))) != self._source_width:
            self._lay_out(width)
        self.rows += rows
        self._sources = None
        shaped = self._encoder.shaped(len(rows), self._bucket("source", max(lengths[live:])))
        if self._encoded_at == self._device.synchronisations:  # The last upload may still be reading.
            self._device.synchronise()
        inputs = source_inputs(self.encoder, rows)
        if contract.SOURCE_FEATURES in self.encoder.inputs:
            inputs[contract.SOURCE_FEATURES] = np.array([row.source.features for row in rows])
        self._write(shaped, inputs)
        encoded = shaped.binding.arrays
        for index, row in enumerate(rows):
            row.max_length = self._axes["capacity"] - self._axes["block"]
            if contract.VERIFIER_STATES in encoded:
                assert isinstance(row.source.features, DeviceArray)
                self._device.copy(
                    encoded[contract.VERIFIER_STATES].rows(index, index + 1), row.source.features
                )
        self._graphs.run(self.encoder, shaped, shaped.work)
        self._encoded_at = self._device.synchronisations
        cache = self._cache(len(lengths), width)
        for name, axis in self._cross.items():
            self._device.copy(cache[name].rows(live, len(lengths)), encoded[name], axis)
        if (output := encoded.get(contract.ENCODER_STATES)) is None:
            return [None] * len(rows)
        return [
            output.rows(index, index + 1).view((length, output.shape[-1]))
            for index, length in enumerate(lengths[live:])
        ]

    def remove(self, row: Row) -> None:
        """The last row takes its place. Masks do not hide NaN or infinity, so a row with any is wiped."""
        index, last = self.rows.index(row), len(self.rows) - 1
        if index != last:
            cache = self._cache(len(self.rows), self._source_width)
            for name in (*self._cross, *self._own):
                self._device.copy(cache[name].rows(index, index + 1), cache[name].rows(last, last + 1))
        self.rows[index] = self.rows[last]
        self.rows.pop()
        self._sources = None
        if row.overflowed:
            self._lay_out(self._source_width, wipe=True)
            for name in self._own:
                self._device.zero(self._decoder.resident[name].rows(last, self._axes["batch"]))

    def max_width(self, rows: int) -> int:
        return self.capabilities.max_width

    def rows_to_run(self, wanted: list[Row]) -> list[Row]:
        return list(self.rows)

    def run(self, blocks: Blocks, inputs: Arrays, outputs: Arrays) -> None:
        window = self._bucket("window", max(blocks.starts) + max(map(len, blocks.tokens)))
        if blocks.paths:
            inputs = {**tree_inputs(blocks.paths, window, outputs), **inputs}
        shaped = self._prepare(blocks, inputs, window)
        self._graphs.run(self.decoder, shaped, shaped.work)
        self._device.synchronise()
        for name, target in outputs.items():
            packed = shaped.outputs.on_host.get(name)
            read_leading(target, self._fetch(shaped.binding.arrays[name]) if packed is None else packed[0])

    def run_chain(
        self, blocks: Blocks, inputs: Arrays, steps: int
    ) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        first = self._prepare(blocks, inputs, capacity := self._axes["capacity"])
        rest = self._decoder.shaped(len(blocks.rows), self._source_width, 1, capacity)
        ends = [start + len(tokens) for start, tokens in zip(blocks.starts, blocks.tokens, strict=True)]
        assert max(ends) + steps - 1 <= capacity
        later = rest.inputs.on_host
        if not self._chain_has_sources:
            for name, values in {contract.READS: 0, **(self._sources or {})}.items():
                later[name][1:] = values
            self._chain_has_sources = True
        later[contract.CACHE_POSITIONS][1:] = self._offsets[:-1] + ends

        def work(enqueue: Enqueue) -> None:
            first.work(enqueue)
            for slot in range(1, steps):
                rest.work(enqueue, slot, feeds_back=True)

        self._graphs.run(self.decoder, (first, steps), work, steps)
        self._device.synchronise()
        outputs = first.outputs.on_host  # Their layout does not depend on the block.
        return outputs[contract.BEST_IDS][:steps, :, 0], outputs[contract.BEST_PROBS][:steps, :, 0]

    def to_host(self, states: Features | None) -> NDArray[np.float32]:
        assert isinstance(states, DeviceArray)
        return self._fetch(states).copy()

    def _move_slots(self, row: Row, moves: dict[int, int]) -> None:
        index = self.rows.index(row)
        for name in self._own:
            for source, target in moves.items():
                self._device.move(self._decoder.resident[name].rows(index, index + 1), source, target, axis=2)

    def _prepare(self, blocks: Blocks, inputs: Arrays, window: int) -> Shaped:
        width = self._bucket("block", max(map(len, blocks.tokens)))
        # Backends differ on writes past the cache, and some are silent, so none may happen.
        assert max(blocks.starts) + width <= self._axes["capacity"] or not self._own
        if self._sources is None:
            self._sources = source_inputs(self.decoder, self.rows, self._source_width)
            self._chain_has_sources = False
        shaped = self._decoder.shaped(len(blocks.rows), self._source_width, width, window)
        self._write(shaped, {**block_inputs(self.decoder, blocks, width), **inputs, **self._sources})
        return shaped

    def _write(self, shaped: Shaped, inputs: Arrays) -> None:
        self._device.require_open()  # Otherwise the pinned memory is gone.
        for name, target in shaped.first_inputs:
            write_padded(target, inputs[name])

    def _fetch(self, array: DeviceArray) -> NDArray[Any]:
        """Download an array. The result is valid until the next fetch."""
        self._device.require_open()
        self._device.download(pinned := self._pinned[: array.nbytes], array)
        self._device.synchronise()
        return pinned.view(array.dtype).reshape(array.shape)

    def _cache(self, rows: int, width: int) -> dict[str, DeviceArray]:
        return self._decoder.shaped(rows, width).binding.arrays

    def _lay_out(self, width: int, *, wipe: bool = False) -> None:
        """Give the live rows another source length, by way of the encoder's buffers."""
        if live := len(self.rows):
            before, after = self._cache(live, self._source_width), self._cache(live, width)
            spare = self._encoder.shaped(live, self._source_width).binding.arrays
        for name, axis in self._cross.items():
            if live:
                self._device.copy(spare[name], before[name])
            if wipe:
                self._device.zero(self._decoder.resident[name])
            if live:
                self._device.copy(after[name], spare[name], axis)
        self._source_width = width

    def _bucket(self, axis: str, size: int) -> int:
        return self._buckets[axis][bisect_left(self._buckets[axis], size)]
