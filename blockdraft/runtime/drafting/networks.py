"""Drafters that are networks. Each has an engine of its own, with a row for each sequence."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import cast
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from blockdraft.bundle import contract
from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import AttachedDrafter
from blockdraft.engines.base import Arrays, Blocks, Engine
from blockdraft.engines.padding import padded
from blockdraft.engines.rows import Features, Row, Source
from blockdraft.runtime.drafting.acceptance import Estimates
from blockdraft.runtime.drafting.base import Proposer
from blockdraft.runtime.drafting.builder import MAX_CONFIDENCE, DraftBuilder, Prediction, grow, grow_in_engine
from blockdraft.runtime.drafting.draft import Draft
from blockdraft.runtime.drafting.prices import Prices
from blockdraft.runtime.drafting.reranker import Reranker
from blockdraft.runtime.search.sequence import Sequence, shared_length

CHAIN_STEPS = 8  # An adaptive chain on a GPU has this many, since stopping early costs more than it saves.


@dataclass(eq=False)
class _Row(Row):
    cached: list[int] = field(default_factory=list)  # These tokens are in its cache.
    path: list[int] = field(default_factory=list)  # The next run predicts what follows these.

    @property
    def start(self) -> int:
        """Return where the tokens that must be fed begin. The path's last token is always among them."""
        return min(shared_length(self.cached, self.path), len(self.path) - 1)


class NetworkDrafter(Proposer):
    def __init__(self, engine: Engine, spec: AttachedDrafter) -> None:
        self.engine, self._spec = engine, spec
        self._rows: WeakKeyDictionary[Sequence, _Row] = WeakKeyDictionary()

    def encode(self, states: Mapping[Sequence, Features | None]) -> None:
        rows = {}
        for sequence, features in states.items():
            source = sequence.row.source
            length = min(source.length, self._spec.max_source_tokens or source.length)
            if contract.SOURCE_FEATURES in self.engine.encoder.inputs:
                features = source.features
            elif self._spec.trained and source.features is not None:
                length = heard_positions(source.features)
                source = source._replace(ids=[self._spec.mask_token or 0] * length)
                features = features[:length] if isinstance(features, np.ndarray) else features
            own = Source(length, source.ids[:length], features, source.encodings)
            rows[sequence] = _Row(own, path=list(sequence.tokens))
        self.engine.encode(list(rows.values()))
        for sequence, row in rows.items():
            row.source = row.source._replace(features=None)
            self._rows[sequence] = row

    def draft(self, batch: list[Sequence], limits: list[int], estimates: Estimates) -> list[Draft]:
        builders, drafting = list(map(DraftBuilder, batch, limits, estimates)), dict[_Row, DraftBuilder]()
        for builder in builders if any(limits) else ():
            if (row := self._rows.get(builder.sequence)) is None:
                continue
            if builder.sequence.options.block_size and not self._spec.trained:
                builder.branching = False  # A checkpoint's probabilities are not those of being accepted.
            if self._approach(row, builder.path):
                drafting[row] = builder
            else:
                self.remove(builder.sequence)
        if any(builder.room for builder in drafting.values()):
            self._extend(drafting)
        for row, builder in drafting.items():
            if math.isnan(builder.prob):
                row.overflowed = True
                self.remove(builder.sequence)
        return [builder.draft for builder in builders]

    def remove(self, sequence: Sequence) -> None:
        if (row := self._rows.pop(sequence, None)) is not None:
            self.engine.remove(row)

    def run_price(self, prices: Prices) -> float:
        return prices.drafter

    @abstractmethod
    def _extend(self, builders: dict[_Row, DraftBuilder]) -> None:
        """Grow each row's draft."""

    def _approach(self, row: _Row, path: list[int]) -> bool:
        """Feed a row until one run can take the rest of its path. Return whether that is possible."""
        row.path, width = path, self.engine.capabilities.max_width
        while len(path) - row.start > width and self._spec.kind != "fairseq":  # That kind has no cache.
            row.path = path[: row.start + width]
            blocks = self._catch_up(self._rows_to_run([row]))
            self._run(blocks, _read_last(blocks))
            row.path = path
        return len(path) - row.start <= width

    def _rows_to_run(self, wanted: list[_Row]) -> list[_Row]:
        return cast(list[_Row], self.engine.rows_to_run(list(wanted)))

    def _catch_up(self, rows: list[_Row]) -> Blocks:
        """Return what each row's cache lacks of its path. With nothing new, a row repeats its last token."""
        starts = [row.start for row in rows]
        for row in rows:
            row.cached = row.path
        return Blocks(rows, [row.path[start:] for row, start in zip(rows, starts, strict=True)], starts)

    def _run(self, blocks: Blocks, reads: Arrays) -> dict[Row, list[Prediction]]:
        """Return each row's prediction at each of its reads."""
        shape = *reads[contract.READS].shape, self.engine.decoder.outputs[contract.BEST_IDS].width
        ids, probs = np.empty(shape, np.int64), np.empty(shape, np.float32)
        self.engine.run(blocks, reads, {contract.BEST_IDS: ids, contract.BEST_PROBS: probs})
        rows = zip(blocks.rows, ids.tolist(), probs.tolist(), strict=True)
        return {row: list(zip(own_ids, own_probs, strict=True)) for row, own_ids, own_probs in rows}


class StepDrafter(NetworkDrafter):
    """Drafts a token a run, and stops when it is unsure. For another branch, its cache is rolled back."""

    def _extend(self, builders: dict[_Row, DraftBuilder]) -> None:
        row_of = {builder: row for row, builder in builders.items()}

        def predict(growing: list[DraftBuilder]) -> list[Prediction]:
            for builder in growing:
                row_of[builder].path = builder.path
            blocks = self._catch_up(self._rows_to_run([row_of[builder] for builder in growing]))
            predictions = self._run(blocks, _read_last(blocks))
            return [predictions[row_of[builder]][0] for builder in growing]

        grow(list(row_of), predict)


class FusedStepDrafter(NetworkDrafter):
    """The fused engine grows the drafts that `StepDrafter` would, without returning between runs."""

    def _extend(self, builders: dict[_Row, DraftBuilder]) -> None:
        # A relaxed output depends on its drafts, and a fixed block measures the drafter, so both keep FP32.
        options = [builder.sequence.options for builder in builders.values()]
        roughly = self._spec.trained and all(each.beta == 1 and each.block_size is None for each in options)
        grower, starts = partial(self.engine.grow, roughly=bool(roughly)), [row.start for row in builders]
        caches = grow_in_engine(list(builders.values()), list(builders), starts, grower)
        for row, cached in zip(builders, caches, strict=True):
            row.cached = cached


class ChainedStepDrafter(NetworkDrafter):
    """On a GPU, all the steps are one CUDA graph, and the host cuts the chain afterwards."""

    def _extend(self, builders: dict[_Row, DraftBuilder]) -> None:
        # Near an output's end it drafts more than fits, since each count of steps is another CUDA graph.
        counts = [
            each.sequence.options.block_size or CHAIN_STEPS for each in builders.values() if each.room > 1
        ]
        steps, rows = max(counts, default=1), self._rows_to_run(list(builders))
        blocks = self._catch_up(rows)
        ids, probs = self.engine.run_chain(blocks, _read_last(blocks), steps)
        for index, row in enumerate(rows):
            if builder := builders.get(row):
                _cut_chain(builder, ids[:, index], probs[:, index])
                builder.draft.runs = steps
                row.cached = row.cached + builder.draft.tokens[:-1]


class BlockDrafter(NetworkDrafter):
    """Drafts a whole block in one run, by filling in masks."""

    def __init__(self, engine: Engine, spec: AttachedDrafter, reranker: Reranker | None) -> None:
        super().__init__(engine, spec)
        self._reranker = reranker

    def _extend(self, builders: dict[_Row, DraftBuilder]) -> None:
        assert self._spec.block_size is not None
        assert self._spec.mask_token is not None
        sizes = {
            row: each.sequence.options.block_size or self._spec.block_size for row, each in builders.items()
        }
        rows = self._rows_to_run(list(builders))
        blocks, reads = self._catch_up(rows), []
        for index, row in enumerate(rows):
            size = sizes.get(row, 1)
            if self._spec.kind == "fairseq":  # It has no start token or cache. A mask predicts its own place.
                blocks.tokens[index] = row.path[1:] + [self._spec.mask_token] * size
            else:  # Each position predicts the next, so the last token stands for the first mask.
                blocks.tokens[index] += [self._spec.mask_token] * (size - 1)
            reads.append(list(range(len(blocks.tokens[index])))[-size:])
        predictions = self._run(blocks, {contract.READS: padded(reads)})
        for row, builder in builders.items():
            self._fill(builder, predictions[row][: sizes[row]])

    def _fill(self, builder: DraftBuilder, predictions: list[Prediction]) -> None:
        builder.draft.runs, goes_on = 1, builder.room > 0
        if not builder.branching:  # As in the paper, a chain fills its block.
            builder.final_tokens = ()
        while goes_on:
            depth = builder.depth
            prediction = predictions[depth] if depth < len(predictions) else ([], [])
            if self._reranker and 0 < depth < len(predictions):
                prediction = self._reranker.rerank(builder.path, *prediction)
            goes_on = builder.extend(*prediction)


def network_drafter(engine: Engine, bundle: Bundle) -> NetworkDrafter:
    spec = bundle.manifest.drafter
    assert spec is not None
    if spec.kind in ("block", "fairseq"):
        return BlockDrafter(engine, spec, Reranker(bundle.verified(spec.reranker)) if spec.reranker else None)
    if engine.capabilities.grows_drafts:
        return FusedStepDrafter(engine, spec)
    return (ChainedStepDrafter if engine.capabilities.runs_chains else StepDrafter)(engine, spec)


def heard_positions(features: Features) -> int:
    """Return the length of a window of speech up to the first position of the silence that pads it.

    A trained drafter reads no further. For its pointer, each position holds the mask, which is never right.
    """
    rows = np.asarray(features)
    return min(int(np.flatnonzero((rows != rows[-1]).any(1)).max(initial=-1)) + 2, len(rows))


def _read_last(blocks: Blocks) -> Arrays:
    return {contract.READS: padded([[len(tokens) - 1] for tokens in blocks.tokens])}


def _cut_chain(builder: DraftBuilder, ids: NDArray[np.int64], probs: NDArray[np.float32]) -> None:
    """Make a draft from arrays [steps, candidates], where each step was fed the best token before it."""
    sequence, best = builder.sequence, ids[: builder.room, 0].tolist()
    if sequence.rules.is_free(sequence.generated, len(best)):
        ends = [best.index(token) + 1 for token in sequence.rules.eos_tokens if token in best]
        count = min(ends, default=len(best))
        confidences = np.minimum(probs[:count, 0], MAX_CONFIDENCE).tolist()
        builder.prob = math.prod(confidences)
        if not math.isnan(builder.prob):
            builder.draft = Draft(best[:count], confidences)
        return
    builder.branching = False
    for fed, *prediction in zip(best, ids.tolist(), probs.tolist(), strict=False):
        if not builder.extend(*prediction) or builder.path[-1] != fed:
            break
