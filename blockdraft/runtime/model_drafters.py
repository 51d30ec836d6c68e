"""Drafters that are networks. Each keeps rows of its own, which follow the verifier's batch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from blockdraft.bundle import tensors
from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import AttachedDrafter
from blockdraft.runtime.cached_model import CachedModel, open_graphs, padded
from blockdraft.runtime.drafters import Drafter
from blockdraft.runtime.sequence import Sequence

Guesses = tuple[NDArray[np.int64], NDArray[np.float32]]  # ids and chances: [batch, reads, candidates]

# An adaptive draft is judged by the drafter's own estimate that all of it will be accepted.
WORTH_VERIFYING = 0.15  # below this, a token costs the verifier more than it saves
WORTH_A_STEP = {"step": 0.25, "sibling": 0.5}  # below this, so does running the drafter again


@dataclass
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

    def take(self, ids: list[int], chances: list[float]) -> bool:
        """Draft the best candidate that the rules allow. Returns whether another may follow."""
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
    def __init__(self, model: CachedModel, spec: AttachedDrafter) -> None:
        self._model, self._spec = model, spec
        self._rows: list[_Row] = []  # in the order of the model's rows

    def draft(self, batch: list[Sequence], limits: list[int]) -> list[list[int]]:
        try:
            self._follow(batch)
            rows = {row.sequence: row for row in self._rows}
            for sequence, limit in zip(batch, limits, strict=True):
                rows[sequence].begin(limit)
            self._extend()
        except BaseException:  # an interrupt too: the cache may be half written
            self._reset()
            raise
        if not all(np.isfinite(row.chance) for row in self._rows):  # masks would not hide what caused it
            self._reset()
        return [rows[sequence].tokens[len(sequence.tokens) :] for sequence in batch]

    @abstractmethod
    def _extend(self) -> None:
        """Append a draft to each row's tokens."""

    def _guess(self, blocks: list[list[int]], positions: list[int], reads: list[list[int]]) -> Guesses:
        """The best tokens at the places `reads` of each block."""
        places = padded(reads)
        ids = np.empty((*places.shape, self._model.decoder.outputs[tensors.BEST_IDS][-1]), np.int64)
        chances = np.empty(ids.shape, np.float32)
        self._model.run(
            blocks, positions, {tensors.READS: places}, {tensors.BEST_IDS: ids, tensors.BEST_CHANCES: chances}
        )
        return ids, chances

    def _follow(self, batch: list[Sequence]) -> None:
        for index in reversed(range(len(self._rows))):
            if self._rows[index].sequence not in batch:
                self._model.remove(index)
                self._rows[index] = self._rows[-1]
                self._rows.pop()
        known = {row.sequence for row in self._rows}
        if joined := [sequence for sequence in batch if sequence not in known]:
            self._rows += map(_Row, joined)
            sources = [it.source_ids[: self._spec.max_source_tokens] for it in joined]
            self._model.add(sources, [it.encoder_states for it in joined])

    def _reset(self) -> None:
        self._rows = []
        self._model.reset()


class StepDrafter(_ModelDrafter):
    """Drafts a token a run, and stops when it is unsure."""

    def _extend(self) -> None:
        rows, drafting = self._rows, list(range(len(self._rows)))
        while drafting:
            # A row that has stopped repeats its last token, which changes nothing.
            positions = [min(row.cached, len(row.tokens) - 1) for row in rows]
            blocks = [row.tokens[start:] for row, start in zip(rows, positions, strict=True)]
            ids, chances = self._guess(blocks, positions, [[len(block) - 1] for block in blocks])
            for row in rows:
                row.cached = len(row.tokens)
            drafting = [
                at
                for at in drafting
                if rows[at].take(ids[at, 0].tolist(), chances[at, 0].tolist())
                and rows[at].tokens[-1] not in rows[at].sequence.eos_tokens
                and rows[at].expects(WORTH_A_STEP[self._spec.kind])
            ]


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
        ids, chances = self._guess(blocks, positions, reads)
        for index, row in enumerate(self._rows):
            row.cached = len(row.tokens)
            for place in range(sizes[index]):
                if not row.take(ids[index, place].tolist(), chances[index, place].tolist()):
                    break


def load_drafter(bundle: Bundle, spec: AttachedDrafter, precision: str, threads: int) -> Drafter:
    model = CachedModel(*open_graphs(bundle, spec.precisions[precision], threads))
    return (StepDrafter if spec.kind in ("step", "sibling") else BlockDrafter)(model, spec)
