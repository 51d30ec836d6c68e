"""Drafters that are networks. Each keeps rows of its own, which follow the verifier's batch."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np

from blockdraft.bundle import tensors
from blockdraft.bundle.manifest import AttachedDrafter
from blockdraft.runtime.cached_model import Arrays, CachedModel, padded
from blockdraft.runtime.device_model import DeviceModel
from blockdraft.runtime.drafters import Drafter
from blockdraft.runtime.sequence import Sequence

# An adaptive draft is judged by the drafter's own estimate that all of it will be accepted.
WORTH_VERIFYING = 0.15  # below this, a token costs the verifier more than it saves
WORTH_A_STEP = {"step": 0.25, "sibling": 0.5}  # below this, so does running the drafter again
CHAIN_STEPS = 8  # of an adaptive draft on a GPU, where stopping early would cost more than it saves


@dataclass(eq=False)
class _Row:
    sequence: Sequence
    tokens: list[int] = field(default_factory=list)  # the sequence's, then the draft
    cached: int = 0  # of `tokens`
    limit: int = 0
    chance: float = 1.0

    def begin(self, limit: int) -> None:
        """Roll the cache back to where the verifier parted from the last draft."""
        accepted = self.sequence.tokens
        pairs = enumerate(zip(self.tokens[: self.cached], accepted, strict=False))
        self.cached = next((at for at, (ours, theirs) in pairs if ours != theirs), self.cached)
        self.cached = min(self.cached, len(accepted) - 1)
        self.tokens, self.limit, self.chance = list(accepted), len(accepted) + limit, 1.0

    def take(self, outputs: Arrays, place: tuple[int, int]) -> bool:
        """Draft the best candidate that the rules allow. Returns whether another may follow."""
        ids, chances = (outputs[it][place].tolist() for it in (tensors.BEST_IDS, tensors.BEST_CHANCES))
        sequence, generated = self.sequence, len(self.tokens) - 1
        if (token := sequence.rules.forced(generated)) is None:
            banned = sequence.rules.banned(self.tokens)
            best = next((at for at, it in enumerate(ids) if sequence.allows(it, generated, banned)), None)
            if best is None:
                return False
            token, self.chance = ids[best], self.chance * chances[best]
        if not self.expects(WORTH_VERIFYING):
            return False
        self.tokens.append(token)
        return len(self.tokens) < self.limit

    def expects(self, chance: float) -> bool:
        return self.sequence.options.block_size is not None or self.chance >= chance


class _ModelDrafter(ABC):
    def __init__(self, model: CachedModel, spec: AttachedDrafter, longest_catch_up: int | None) -> None:
        self._model, self._spec, self._longest_catch_up = model, spec, longest_catch_up or math.inf
        self._rows: list[_Row] = []  # in the order of the model's rows

    def draft(self, batch: list[Sequence], limits: list[int]) -> list[list[int]]:
        known = {row.sequence: row for row in self._rows}
        rows = [known.get(sequence) or _Row(sequence) for sequence in batch]
        try:
            for row, limit in zip(rows, limits, strict=True):
                row.begin(limit)
            # A row falls further behind than one block only if this drafter has missed some of its steps.
            self._follow([row for row in rows if len(row.tokens) - row.cached <= self._longest_catch_up])
            if self._rows:
                self._extend()
        except BaseException:  # an interrupt too: the cache may be half written
            self._reset()
            raise
        if not all(np.isfinite(row.chance) for row in self._rows):  # masks would not hide what caused it
            self._reset()
        return [row.tokens[len(row.sequence.tokens) :] for row in rows]

    @abstractmethod
    def _extend(self) -> None:
        """Append a draft to each row's tokens."""

    def _outputs(self, reads: int) -> Arrays:
        """For the best tokens and their chances: [batch, reads, candidates]."""
        shape = len(self._rows), reads, self._model.decoder.outputs[tensors.BEST_IDS].width
        return {
            tensors.BEST_IDS: np.empty(shape, np.int64),
            tensors.BEST_CHANCES: np.empty(shape, np.float32),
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


class StepDrafter(_ModelDrafter):
    """Drafts a token a run, and stops when it is unsure."""

    def _extend(self) -> None:
        drafting = dict(enumerate(self._rows))
        while drafting:
            outputs = self._outputs(1)
            self._model.run(*self._catch_up(), outputs)
            drafting = {
                at: row
                for at, row in drafting.items()
                if row.take(outputs, (at, 0))
                and row.tokens[-1] not in row.sequence.eos_tokens
                and row.expects(WORTH_A_STEP[self._spec.kind])
            }

    def _catch_up(self) -> tuple[list[list[int]], list[int], Arrays]:
        """The inputs that bring the cache up to date. With nothing new, a row repeats its last token."""
        positions = [min(row.cached, len(row.tokens) - 1) for row in self._rows]
        blocks = [row.tokens[start:] for row, start in zip(self._rows, positions, strict=True)]
        for row in self._rows:
            row.cached = len(row.tokens)
        return blocks, positions, {tensors.READS: padded([[len(block) - 1] for block in blocks])}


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
                if row.tokens[-1] != outputs[tensors.BEST_IDS][at, 0, 0]:  # the device went on from another
                    break


class BlockDrafter(_ModelDrafter):
    """Drafts a whole block in one run, by filling in masks."""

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
        self._model.run(blocks, positions, {tensors.READS: padded(reads)}, outputs)
        for index, row in enumerate(self._rows):
            row.cached = len(row.tokens)
            for place in range(sizes[index]):
                if not row.take(outputs, (index, place)):
                    break


def model_drafter(model: CachedModel, spec: AttachedDrafter, longest_catch_up: int | None = None) -> Drafter:
    if spec.kind in ("block", "fairseq"):
        return BlockDrafter(model, spec, longest_catch_up)
    stepper = ChainedStepDrafter if isinstance(model, DeviceModel) else StepDrafter
    return stepper(model, spec, longest_catch_up)
