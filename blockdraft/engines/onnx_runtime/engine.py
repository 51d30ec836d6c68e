"""The ONNX graphs on the CPU. This is the reference and the fallback, so it is plain rather than fast."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockdraft.bundle import contract, formats
from blockdraft.bundle.manifest import Manifest
from blockdraft.engines.base import Arrays, Blocks, Capabilities, Engine, feature_input
from blockdraft.engines.costs import onnx_runtime_roofline
from blockdraft.engines.memory import source_bytes
from blockdraft.engines.onnx_runtime.session import CpuSession
from blockdraft.engines.padding import block_inputs, cache_axes, source_inputs, tree_inputs
from blockdraft.engines.rows import Features, Row

_SLOT_STEP = 32  # The self-attention cache grows by this many slots at a time.
_SHORT_SOURCE = 256  # Sources under this length run together, and longer ones within a factor of two.

_Cache = dict[str, NDArray[Any]]


class OnnxRuntimeEngine(Engine):
    """Each row owns its KV arrays. Rows that run together are stacked, and then hold views of the stack."""

    encoder: CpuSession
    decoder: CpuSession

    def __init__(self, encoder: CpuSession, decoder: CpuSession, manifest: Manifest, precision: str) -> None:
        super().__init__(encoder, decoder, manifest.model)
        self._cross, self._own = cache_axes(decoder, "source"), cache_axes(decoder, "capacity")
        self._stacks: dict[tuple[Row, ...], tuple[int, _Cache]] = {}  # The last run's have these capacities.
        # A lone query and a side branch are summed in other orders, and INT8 amplifies that last bit.
        self._min_width = 2 if precision == "int8" else 1
        self.capabilities = Capabilities(
            roofline=onnx_runtime_roofline(precision),
            max_source_tokens=manifest.model.max_source_tokens,
            source_bytes=partial(source_bytes, manifest, is_fused=False),
            exact_on_branches=precision != "int8" and formats.has_full_verifier(manifest),
            survives_fork=decoder.threads == 1,
        )

    def run(self, blocks: Blocks, inputs: Arrays, outputs: Arrays) -> None:
        groups = defaultdict(list)  # Padding a short source to a very long one would waste memory.
        for index, row in enumerate(blocks.rows):
            groups[(row.source.length // _SHORT_SOURCE).bit_length()].append(index)
        for indices in groups.values():
            group = Blocks._make(field and [field[index] for index in indices] for field in blocks)
            own_inputs, own_outputs = (
                {name: array[indices] for name, array in arrays.items()} for arrays in (inputs, outputs)
            )
            self._run_together(group, own_inputs, own_outputs)
            for name, array in own_outputs.items():
                outputs[name][indices] = array

    def remove(self, row: Row) -> None:
        super().remove(row)
        self._drop_stacks([row])

    def reset(self) -> None:
        self._stacks = {}

    def _move_slots(self, row: Row, moves: dict[int, int]) -> None:
        for name in self._own:
            row.cache[name][:, list(moves.values())] = row.cache[name][:, list(moves)]

    def _encode(self, rows: list[Row]) -> list[Features | None]:
        return [self._encode_alone(row) for row in rows]

    def _encode_alone(self, row: Row) -> Features | None:
        inputs = source_inputs(self.encoder, [row])
        if name := feature_input(self.encoder):
            inputs[name] = self.to_host(row.source.features)[None]
        row.cache = {name: array[0] for name, array in self.encoder.run(inputs).items()}
        states: Features | None = row.cache.pop(contract.ENCODER_STATES, None)
        return states

    def _run_together(self, blocks: Blocks, inputs: Arrays, outputs: Arrays) -> None:
        width = outputs[contract.BEST_IDS].shape[1] if blocks.paths else max(map(len, blocks.tokens))
        capacity, stack = self._stacked(tuple(blocks.rows), max(blocks.starts) + width)
        given = source_inputs(self.decoder, blocks.rows) | block_inputs(self.decoder, blocks, width)
        if blocks.paths:
            given |= tree_inputs(blocks.paths, capacity, outputs)
        updated = {contract.updated(name): stack[name] for name in self._own}
        self.decoder.run_into({**given, **inputs, **stack}, {**outputs, **updated})

    def _stacked(self, rows: tuple[Row, ...], slots: int) -> tuple[int, _Cache]:
        """Return a capacity of at least `slots`, and the rows' caches padded with zeros to one shape."""
        if rows in self._stacks and slots <= self._stacks[rows][0]:
            return self._stacks[rows]
        self._drop_stacks(rows)
        capacity = slots + -slots % _SLOT_STEP
        axes = {"batch": len(rows), "source": max(row.source.length for row in rows), "capacity": capacity}
        stack = {}
        for name in (*self._cross, *self._own):
            tensor = self.decoder.inputs[name]
            stack[name] = np.zeros(tensor.sized(axes), tensor.dtype)
            for row, target in zip(rows, stack[name], strict=True):
                if (old := row.cache.get(name)) is not None:
                    shared = tuple(map(slice, map(min, old.shape, target.shape)))
                    target[shared] = old[shared]
                row.cache[name] = target
        self._stacks[rows] = capacity, stack
        return capacity, stack

    def _drop_stacks(self, rows: Sequence[Row]) -> None:
        self._stacks = {key: stack for key, stack in self._stacks.items() if set(key).isdisjoint(rows)}
