"""The fused CPU engine. Each row owns its cache, so nothing is padded, copied or shared between threads."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

import numpy as np

from blockdraft.bundle import contract
from blockdraft.bundle.manifest import Manifest
from blockdraft.engines.base import Arrays, Blocks, Capabilities, ChainLimits, Engine, Prediction
from blockdraft.engines.costs import Roofline
from blockdraft.engines.memory import source_bytes
from blockdraft.engines.native.int4 import Int4Decoder
from blockdraft.engines.native.program import NativeGraph, call
from blockdraft.engines.rows import Features, Head, Row, Tree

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
_FEWEST_CANDIDATES = 2  # The lookahead drafter reads so many.


class NativeEngine(Engine):
    encoder: NativeGraph
    decoder: NativeGraph

    def __init__(
        self, encoder: NativeGraph, decoder: NativeGraph, manifest: Manifest, bits: int | None = None
    ) -> None:
        super().__init__(encoder, decoder, manifest.model)
        self._manifest, self._bits, self._self_drafter = manifest, bits, Int4Decoder(decoder)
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
        call(self._kernels(self.decoder).decode, caches, tokens, starts, masks, inputs, outputs)

    def draft(self, blocks: Blocks, limits: list[ChainLimits], threshold: float) -> list[list[Prediction]]:
        caches, count = [row.cache for row in blocks.rows], self.decoder.outputs[contract.BEST_IDS].width
        return call(
            self.decoder.program.draft, caches, blocks.tokens, blocks.starts, limits, threshold, count, 1
        )

    def self_drafter(self) -> Int4Decoder:
        return self._self_drafter

    def in_int8(self) -> "NativeEngine":
        return NativeEngine(self.encoder, self.decoder, self._manifest, bits=8)

    def close(self) -> None:
        self._self_drafter.close()

    def _head_arrays(self, batch: list[Tree], width: int, head: Head) -> tuple[Arrays, Arrays]:
        """Each candidate costs time here, and a row's log-sum-exp depends on whether it needs all logits."""
        heads = {tree.head for tree in batch}
        if head.candidates is None and all(own.candidates for own in heads):
            head = head._replace(candidates=min(_FEWEST_CANDIDATES, self.model.target_vocabulary))
        inputs, outputs = super()._head_arrays(batch, width, head)
        if len(heads) > 1:
            wanted = [
                [head.logprobs or tree.head.logprobs, head.logits or tree.head.logits] for tree in batch
            ]
            inputs = {**inputs, "wanted": np.array(wanted, np.int64)}
        return inputs, outputs

    def _move_slots(self, row: Row, moves: dict[int, int]) -> None:
        row.cache.move_slots([*moves.items()])

    def _kernels(self, graph: NativeGraph) -> "Kernels":
        return graph.in_bits(self._bits) if self._bits else graph.program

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
        call(self._kernels(self.encoder).encode, [row.cache for row in rows], arrays)
        return [
            arrays[contract.ENCODER_STATES][0, start:stop] if output else None
            for start, stop in pairwise(ends)
        ]


def _roofline(decoder: NativeGraph) -> Roofline:
    weight_bytes = decoder.weight_bytes / decoder.weight_count
    integers, (in_16_bits, in_int8) = (
        decoder.integer_count / decoder.weight_count,
        _TOKEN_COSTS[decoder.instruction_set],
    )
    token = (integers * in_int8 + (1 - integers) * 2 * in_16_bits) / weight_bytes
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
