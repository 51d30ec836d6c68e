"""The fused CPU engine. Each row owns its cache, so nothing is padded, copied or shared between threads."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from blockdraft.bundle import contract
from blockdraft.bundle.manifest import Manifest
from blockdraft.engines.base import Arrays, Blocks, Capabilities, Engine, feature_input
from blockdraft.engines.drafts import Acceptance, DraftPlan, GrownDraft
from blockdraft.engines.memory import source_bytes
from blockdraft.engines.native.costs import roofline
from blockdraft.engines.native.int4 import Int4Decoder
from blockdraft.engines.native.program import NativeGraph, call
from blockdraft.engines.rows import Features, Head, Row, Tree

if TYPE_CHECKING:
    from blockdraft.engines.native._kernels import Program as Kernels

_ENCODED_TOKENS = 512  # A run takes sources until it has this many. More would only leave the CPU's caches.
_FEWEST_CANDIDATES = 2  # The lookahead drafter reads so many.


class NativeEngine(Engine):
    encoder: NativeGraph
    decoder: NativeGraph

    def __init__(
        self, encoder: NativeGraph, decoder: NativeGraph, manifest: Manifest, bits: int | None = None
    ) -> None:
        super().__init__(encoder, decoder, manifest.model)
        self._manifest, self._bits = manifest, bits
        self._self_drafter = Int4Decoder(decoder, manifest.model.target_vocabulary)
        self.capabilities = Capabilities(
            roofline=roofline(decoder),
            max_source_tokens=manifest.model.max_source_tokens,
            source_bytes=partial(source_bytes, manifest, is_fused=True),
            skips_padding=True,
            grows_drafts=True,
            survives_fork=True,
        )

    def run(self, blocks: Blocks, inputs: Arrays, outputs: Arrays) -> None:
        rows, tokens, starts, paths = blocks
        if contract.CACHE_POSITIONS not in self.decoder.inputs:
            starts = [0] * len(rows)
        masks = [_as_bytes(own) for own in paths or ()]
        caches = [row.cache for row in rows]
        call(self._kernels(self.decoder).decode, caches, tokens, starts, masks, inputs, outputs)

    def grow(
        self, rows: list[Row], plans: list[DraftPlan], acceptances: list[Acceptance], *, roughly: bool = False
    ) -> list[GrownDraft]:
        program = call(self.decoder.in_bits, 8) if roughly else self.decoder.program
        sizes = self.decoder.outputs[contract.BEST_IDS].width, self.model.target_vocabulary
        grown = call(program.draft, [row.cache for row in rows], plans, acceptances, *sizes, 1)
        return list(map(GrownDraft._make, grown))

    def self_drafter(self) -> Int4Decoder:
        return self._self_drafter

    def in_int8(self) -> "NativeEngine":
        return NativeEngine(self.encoder, self.decoder, self._manifest, bits=8)

    def close(self) -> None:
        self._self_drafter.close()

    # A pass leaves the CPU's caches cold, so even a small call into NumPy is slow. These two avoid some.

    def _note_overflows(self, rows: list[Row], scores: NDArray[np.float32]) -> None:
        if not math.isfinite(sum(scores.data.cast("B").cast("f"))):
            super()._note_overflows(rows, scores)

    def _rule_lists(self, batch: list[Tree], width: int) -> dict[str, NDArray[np.int64]]:
        has_rules = any(any(tree.banned) or tree.penalised for tree in batch)
        return super()._rule_lists(batch, width) if has_rules else {}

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
        return [states for run in _encoder_runs(rows) for states in self._encode_together(run)]

    def _encode_together(self, rows: list[Row]) -> list[Features | None]:
        """The sources lie back to back, so features and states are [1, tokens, width]."""
        for row in rows:
            row.cache = self.encoder.new_cache(row.source.ids or [0] * row.source.length)
        arrays, ends = {}, list(accumulate((row.source.length for row in rows), initial=0))
        if name := feature_input(self.encoder):
            features = [self.to_host(row.source.features) for row in rows]
            arrays[name] = np.concatenate(features)[None]
        if output := self.encoder.outputs.get(contract.ENCODER_STATES):
            arrays[contract.ENCODER_STATES] = np.empty((1, ends[-1], output.width), np.float32)
        call(self._kernels(self.encoder).encode, [row.cache for row in rows], arrays)
        return [
            arrays[contract.ENCODER_STATES][0, start:stop] if output else None
            for start, stop in pairwise(ends)
        ]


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
