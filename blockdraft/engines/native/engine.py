"""The fused CPU engine. Each row owns its cache, so nothing is padded, copied or shared between threads."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

import numpy as np

from blockdraft.bundle import contract
from blockdraft.bundle.manifest import Manifest
from blockdraft.engines.base import Arrays, Blocks, Capabilities, Engine, Quantised
from blockdraft.engines.costs import Roofline
from blockdraft.engines.memory import source_bytes
from blockdraft.engines.native.program import NativeGraph
from blockdraft.engines.rows import Features, Row
from blockdraft.errors import EngineError, summarise

if TYPE_CHECKING:
    from blockdraft.engines.native._kernels import Program as Kernels

_ENCODED_TOKENS = 512  # A run takes sources until it has this many. More would only leave the CPU's caches.
# A token's cost with weights of 16 bits, and of 8. Arm's are estimates, from its counts of instructions.
_TOKEN_COSTS = {
    "avx512": (0.12, 0.102),
    "avx2": (0.18, 0.153),
    "neon-dotprod": (0.27, 0.13),
    "neon": (0.27, 0.35),
    "portable": (0.6, 0.51),
}
_RUN_OVERHEAD_BYTES = 12e6  # Besides its weights, a run takes as long as reading this many bytes.


class NativeEngine(Engine):
    encoder: NativeGraph
    decoder: NativeGraph

    def __init__(
        self, encoder: NativeGraph, decoder: NativeGraph, manifest: Manifest, *, quantises: bool = False
    ) -> None:
        super().__init__(encoder, decoder, manifest.model)
        self._manifest, self._quantises = manifest, quantises
        self.capabilities = Capabilities(
            roofline=_roofline(decoder),
            max_source_tokens=manifest.model.max_source_tokens,
            source_bytes=partial(source_bytes, manifest, is_fused=True),
            skips_padding=True,
            survives_fork=True,
        )

    def encode(self, rows: Sequence[Row]) -> list[Features | None]:
        return [states for run in _encoder_runs(rows) for states in self._encode(run)]

    def run(self, blocks: Blocks, inputs: Arrays, outputs: Arrays) -> None:
        rows, tokens, starts, paths = blocks
        if contract.CACHE_POSITIONS not in self.decoder.inputs:
            starts = [0] * len(rows)
        masks = [_as_bytes(own) for own in paths or ()]
        caches = [row.cache for row in rows]
        _call(self._kernels(self.decoder).decode, caches, tokens, starts, masks, inputs, outputs)

    def quantised(self) -> Quantised:
        program = self.decoder.program
        price = (_RUN_OVERHEAD_BYTES + program.weight_count) / (_RUN_OVERHEAD_BYTES + program.weight_bytes)
        return Quantised(NativeEngine(self.encoder, self.decoder, self._manifest, quantises=True), price)

    def prepare(self) -> None:
        self._kernels(self.decoder)

    def _move_slots(self, row: Row, moves: dict[int, int]) -> None:
        row.cache.move_slots([*moves.items()])

    def _kernels(self, graph: NativeGraph) -> "Kernels":
        return graph.quantised if self._quantises else graph.program

    def _encode(self, rows: list[Row]) -> list[Features | None]:
        """The sources lie back to back, so features and states are [1, tokens, width]."""
        for row in rows:
            row.cache = self.encoder.new_cache(row.source.ids)
        arrays, ends = {}, list(accumulate((row.source.length for row in rows), initial=0))
        if contract.VERIFIER_STATES in self.encoder.inputs:
            features = [self.to_host(row.source.features) for row in rows]
            arrays[contract.VERIFIER_STATES] = np.concatenate(features)[None]
        if output := self.encoder.outputs.get(contract.ENCODER_STATES):
            arrays[contract.ENCODER_STATES] = np.empty((1, ends[-1], output.width), np.float32)
        _call(self._kernels(self.encoder).encode, [row.cache for row in rows], arrays)
        return [
            arrays[contract.ENCODER_STATES][0, start:stop] if output else None
            for start, stop in pairwise(ends)
        ]


def _roofline(decoder: NativeGraph) -> Roofline:
    weight_bytes = decoder.program.weight_bytes / decoder.program.weight_count
    in_16_bits, in_int8 = _TOKEN_COSTS[decoder.instruction_set]
    token = in_int8 if weight_bytes < 1.5 else in_16_bits * 2 / weight_bytes
    return Roofline(0.02, token, 0.35, row=0.08 / weight_bytes, drafter_run=0.04 / weight_bytes)


def _as_bytes(paths: list[int]) -> list[bytes]:
    """If the last token sees every slot, the block is a chain, which the kernels assume without paths."""
    slots = paths[-1].bit_length()
    if paths[-1].bit_count() == slots:
        return []
    return [path.to_bytes(-(-slots // 8), "little") for path in paths]


def _encoder_runs(rows: Sequence[Row]) -> Iterator[list[Row]]:
    run, tokens = [], 0
    for row in rows:
        run.append(row)
        if (tokens := tokens + row.source.length) >= _ENCODED_TOKENS or row is rows[-1]:
            yield run
            run, tokens = [], 0


def _call(kernels: Callable[..., None], *arguments: object) -> None:
    try:
        kernels(*arguments)
    except (ValueError, MemoryError) as error:
        raise EngineError(
            f"The CPU engine failed: {summarise(error)}. If memory ran out, lower --batch-tokens."
        ) from error
