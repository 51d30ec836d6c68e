"""Drafters that are networks. Each keeps rows of its own, which follow the verifier's batch."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from blockdraft.bundle import contract
from blockdraft.bundle.manifest import AttachedDrafter
from blockdraft.runtime.drafting.acceptance import Outlook
from blockdraft.runtime.drafting.base import Draft
from blockdraft.runtime.model.cached_model import Arrays, CachedModel, padded
from blockdraft.runtime.model.device import DeviceModel
from blockdraft.runtime.search.sequence import Sequence

_SUREST = 0.99  # only a forced token is certain
CHAIN_STEPS = 8  # of an adaptive draft on a GPU, where stopping early would cost more than it saves


@dataclass(eq=False)
class _Row:
    sequence: Sequence
    tokens: list[int] = field(default_factory=list)  # the sequence's, then the draft
    cached: int = 0  # of `tokens`
    limit: int = 0
    outlook: Outlook | None = None
    confidences: list[float] = field(default_factory=list)
    chance: float = 1.0  # that the whole draft is accepted

    def begin(self, limit: int, outlook: Outlook | None) -> None:
        """Roll the cache back to where the verifier parted from the last draft."""
        accepted = self.sequence.tokens
        pairs = enumerate(zip(self.tokens[: self.cached], accepted, strict=False))
        self.cached = next((at for at, (ours, theirs) in pairs if ours != theirs), self.cached)
        self.cached = min(self.cached, len(accepted) - 1)
        self.tokens, self.limit, self.chance = list(accepted), len(accepted) + limit, 1.0
        self.outlook, self.confidences = outlook, []

    @property
    def has_room(self) -> bool:
        return len(self.tokens) < self.limit

    def take(self, outputs: Arrays, place: tuple[int, int]) -> bool:
        """Draft the best candidate that the rules allow. Returns whether another may follow."""
        if not self.has_room:
            return False
        ids, chances = (
            outputs[contract.BEST_IDS][place].tolist(),
            outputs[contract.BEST_CHANCES][place].tolist(),
        )
        sequence, generated, confidence = self.sequence, len(self.tokens) - 1, 1.0
        if (token := sequence.rules.forced(generated)) is None:
            banned = sequence.rules.banned(self.tokens)
            best = next((at for at, it in enumerate(ids) if sequence.allows(it, generated, banned)), None)
            if best is None:
                return False
            token, confidence = ids[best], min(chances[best], _SUREST)
        self.chance *= self.outlook.record.chance(confidence) if self.outlook else confidence
        if math.isnan(self.chance):
            return False
        self.tokens.append(token)
        self.confidences.append(confidence)
        return self.has_room


class ModelDrafter(ABC):
    def __init__(self, model: CachedModel, spec: AttachedDrafter, longest_catch_up: int | None) -> None:
        self._model, self._spec, self._longest_catch_up = model, spec, longest_catch_up or math.inf
        self._rows: list[_Row] = []  # in the order of the model's rows

    def draft(
        self, batch: list[Sequence], limits: list[int], outlooks: list[Outlook | None] | None = None
    ) -> list[list[int]]:
        """A row with an outlook may stop short of its limit."""
        known = {row.sequence: row for row in self._rows}
        rows = [known.get(sequence) or _Row(sequence) for sequence in batch]
        try:
            for row, limit, outlook in zip(rows, limits, outlooks or [None] * len(rows), strict=True):
                row.begin(limit, outlook)
            # At rest a new row need not be encoded, unless on a GPU, which keeps its states for one step.
            on_gpu = isinstance(self._model, DeviceModel)
            needed = [row for row in rows if row.has_room or on_gpu or row.sequence in known]
            self._follow([row for row in needed if len(row.tokens) - row.cached <= self._longest_catch_up])
            if any(row.has_room for row in self._rows):
                self._extend()
        except BaseException:  # an interrupt too: the cache may be half written
            self._reset()
            raise
        if any(math.isnan(row.chance) for row in self._rows):  # masks would not hide what caused it
            self._reset()
        return [Draft(row.tokens[len(row.sequence.tokens) :], row.confidences) for row in rows]

    def runs(self, length: int) -> int:
        """Of the network, for a draft this long."""
        return length

    @abstractmethod
    def _extend(self) -> None:
        """Append a draft to each row's tokens."""

    def _outputs(self, reads: int) -> Arrays:
        """For the best tokens and their chances: [batch, reads, candidates]."""
        shape = len(self._rows), reads, self._model.decoder.outputs[contract.BEST_IDS].width
        return {
            contract.BEST_IDS: np.empty(shape, np.int64),
            contract.BEST_CHANCES: np.empty(shape, np.float32),
        }

    def _follow(self, rows: list[_Row]) -> None:
        for index in reversed(range(len(self._rows))):
            if self._rows[index] not in rows:
                self._model.remove(index)
                self._rows[index] = self._rows[-1]
                self._rows.pop()
        if joined := [row for row in rows if row not in self._rows]:
            self._rows += joined
            sources = [row.sequence.source_ids[: self._spec.max_source_tokens] for row in joined]
            self._model.add(sources, [row.sequence.encoder_states for row in joined])

    def _reset(self) -> None:
        self._rows = []
        self._model.reset()


class StepDrafter(ModelDrafter):
    """Drafts a token a run, and stops when it is unsure."""

    def _extend(self) -> None:
        drafting = dict(enumerate(self._rows))
        while drafting:
            outputs = self._outputs(1)
            self._model.run(*self._catch_up(), outputs)
            drafting = {
                at: row
                for at, row in drafting.items()
                if row.take(outputs, (at, 0)) and row.tokens[-1] not in row.sequence.eos_tokens
            }
            hopes: dict[Outlook | None, float] = defaultdict(float)
            for row in drafting.values():
                hopes[row.outlook] += row.chance
            hopeless = [it for it, hope in hopes.items() if it is not None and hope < it.floor]
            if hopeless:
                drafting = {at: row for at, row in drafting.items() if row.outlook not in hopeless}

    def _catch_up(self) -> tuple[list[list[int]], list[int], Arrays]:
        """The inputs that bring the cache up to date. With nothing new, a row repeats its last token."""
        positions = [min(row.cached, len(row.tokens) - 1) for row in self._rows]
        blocks = [row.tokens[start:] for row, start in zip(self._rows, positions, strict=True)]
        for row in self._rows:
            row.cached = len(row.tokens)
        return blocks, positions, {contract.READS: padded([[len(block) - 1] for block in blocks])}


class ChainedStepDrafter(StepDrafter):
    """On a GPU: all the steps are queued at once, and the host cuts the draft afterwards."""

    _model: DeviceModel

    def _extend(self) -> None:
        count = max(
            min(row.limit - len(row.tokens), row.sequence.options.block_size or CHAIN_STEPS)
            for row in self._rows
        )
        steps = [self._outputs(1) for _ in range(count)]
        self._model.run_chain(*self._catch_up(), steps)
        for at, row in enumerate(self._rows):
            for outputs in steps:
                row.cached = len(row.tokens)
                if not row.take(outputs, (at, 0)) or row.tokens[-1] in row.sequence.eos_tokens:
                    break
                if row.tokens[-1] != outputs[contract.BEST_IDS][at, 0, 0]:  # the device went on from another
                    break


class BlockDrafter(ModelDrafter):
    """Drafts a whole block in one run, by filling in masks."""

    def runs(self, length: int) -> int:
        return min(length, 1)

    def _extend(self) -> None:
        assert self._spec.block_size is not None
        assert self._spec.mask_token is not None
        sizes = [row.sequence.options.block_size or self._spec.block_size for row in self._rows]
        if self._spec.kind == "fairseq":  # no start token and no cache; each mask predicts its own place
            positions, shift = [1] * len(sizes), 0
        else:  # each place predicts the next, so the last token stands for the first mask
            positions, shift = [row.cached for row in self._rows], 1
        blocks = [
            row.tokens[start:] + [self._spec.mask_token] * (size - shift)
            for row, start, size in zip(self._rows, positions, sizes, strict=True)
        ]
        reads = [list(range(len(it) - size, len(it))) for it, size in zip(blocks, sizes, strict=True)]
        outputs = self._outputs(max(sizes))
        self._model.run(blocks, positions, {contract.READS: padded(reads)}, outputs)
        for index, row in enumerate(self._rows):
            row.cached = len(row.tokens)
            for place in range(sizes[index]):
                if not row.take(outputs, (index, place)):
                    break


def model_drafter(
    model: CachedModel, spec: AttachedDrafter, longest_catch_up: int | None = None
) -> ModelDrafter:
    if spec.kind in ("block", "fairseq"):
        return BlockDrafter(model, spec, longest_catch_up)
    stepper = ChainedStepDrafter if isinstance(model, DeviceModel) else StepDrafter
    return stepper(model, spec, longest_catch_up)
