"""Which drafters to ask at each step, and how much of their drafts to verify.

Time is counted in plain passes. At the recent speed, a unit of it is worth `gain` tokens a row, so a
drafted token pays when its chance of acceptance is above `gain` times its cost. No clock is read.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import accumulate, zip_longest
from weakref import WeakKeyDictionary

from blockdraft.runtime.drafting.acceptance import Outlook, TrackRecord
from blockdraft.runtime.drafting.base import Draft, Drafter
from blockdraft.runtime.drafting.copy import CopyDrafter
from blockdraft.runtime.drafting.costs import LONGEST_ADAPTIVE_DRAFT, CostModel, Prices
from blockdraft.runtime.drafting.lookahead import LookaheadDrafter
from blockdraft.runtime.drafting.networks import ModelDrafter
from blockdraft.runtime.search.sequence import Sequence

_UNSTATED_CONFIDENCE = 0.8
_LOOKAHEADS_BEST = 0.15  # hit rate; where a token costs more, it is not even asked
_MEMORY = 30  # steps
_MOST_RECORDS = 16  # a caller may bring a new drafter with each request


class _Experience:
    """Track records, and the recent speed."""

    def __init__(self, *, private: bool = False) -> None:
        self._private, self._records = private, dict[int, tuple[Drafter, TrackRecord]]()
        self._tokens, self._time = 2.5, 1.5

    @property
    def gain(self) -> float:
        return max(self._tokens / self._time, 1)

    def record(self, drafter: Drafter) -> TrackRecord:
        if id(drafter) not in self._records:
            if len(self._records) == _MOST_RECORDS:
                del self._records[next(iter(self._records))]
            self._records[id(drafter)] = drafter, TrackRecord(settled=self._private)
        return self._records[id(drafter)][1]

    def note(self, tokens_per_row: float, time: float) -> None:
        self._tokens += (tokens_per_row - self._tokens) / _MEMORY
        self._time += (time - self._time) / _MEMORY


@dataclass(eq=False)
class _Group:
    """Rows whose drafts are planned together."""

    experience: _Experience
    prices: Prices
    rows: int  # that the prices are for
    is_packed: bool = False  # whether the verifier skips padding
    offers: dict[Sequence, list[tuple[TrackRecord, Draft]]] = field(default_factory=dict)
    outlooks: dict[int, Outlook | None] = field(default_factory=dict)  # None for a drafter that rests
    time: float = 0.0

    def outlook(self, drafter: Drafter) -> Outlook | None:
        if id(drafter) not in self.outlooks:
            record = self.experience.record(drafter)
            cost = self.prices.token + self.prices.drafter * isinstance(drafter, ModelDrafter)
            floor = self.rows * self.experience.gain * cost / max(record.hit_rate, 0.1)
            if isinstance(drafter, LookaheadDrafter):
                asked = self.experience.gain * (self.prices.passes[1] - 1) < _LOOKAHEADS_BEST
            else:
                asked = isinstance(drafter, CopyDrafter) or record.takes_turn(cost)  # copying is free
            self.outlooks[id(drafter)] = Outlook(record, floor) if asked else None
        return self.outlooks[id(drafter)]

    def cut(self, free: int) -> dict[Sequence, list[int]]:
        """Other rows have widened the pass to drafts of `free` tokens already."""
        best = {sequence: _combine(sequence, offers) for sequence, offers in self.offers.items()}
        if self.is_packed and self.rows > 1:  # each token pays for itself
            floor = self.experience.gain * self.prices.token
            cut = {
                it: tokens[: sum(chance > floor for chance in chances)]
                for it, (tokens, chances) in best.items()
            }
            self.time += 1 + self.prices.token * sum(map(len, cut.values())) / self.rows
            return cut
        worth, passes = self.rows * self.experience.gain, self.prices.passes
        free = min(free, LONGEST_ADAPTIVE_DRAFT)
        expected = accumulate(map(sum, zip_longest(*(it for _, it in best.values()), fillvalue=0)), initial=0)
        profits = [tokens - worth * passes[max(width, free)] for width, tokens in enumerate(expected)]
        width = profits.index(max(profits))
        self.time += passes[max(width, free)]
        return {sequence: tokens[:width] for sequence, (tokens, _) in best.items()}


class Planner:
    def __init__(self, costs: CostModel, *, is_packed: bool = False) -> None:
        self.costs, self._is_packed = costs, is_packed
        self._shared = _Experience()
        self._private: WeakKeyDictionary[Sequence, _Experience] = WeakKeyDictionary()
        self._groups: list[_Group] = []

    def propose(self, batch: list[Sequence]) -> list[list[int]]:
        group_of = self._group(batch)
        drafts: dict[Sequence, list[int]] = {it: [] for it in batch}
        served: dict[int, tuple[Drafter, list[Sequence]]] = {}
        for sequence in batch:
            for drafter in sequence.drafters if sequence.draft_room else ():
                served.setdefault(id(drafter), (drafter, []))[1].append(sequence)
        for drafter, sequences in served.values():
            runs: dict[_Group, int] = defaultdict(int)
            for sequence, draft in self._ask(drafter, sequences, group_of).items():
                if (group := group_of.get(sequence)) is None:
                    drafts[sequence] = draft
                else:
                    group.offers[sequence].append((group.experience.record(drafter), draft))
                    runs[group] = max(runs[group], len(draft))
            if isinstance(drafter, ModelDrafter):
                for group, length in runs.items():
                    group.time += drafter.runs(length) * group.prices.drafter
        for group in self._groups:
            drafts |= group.cut(max(map(len, drafts.values())) if group.experience is self._shared else 0)
        return list(drafts.values())

    def learn(self, accepted: dict[Sequence, list[int]]) -> None:
        """What the pass that followed `propose` added to each sequence."""
        for group in self._groups:
            for sequence, offers in group.offers.items():
                for record, draft in offers:
                    record.observe(draft, accepted.get(sequence, []))
            tokens = sum(len(accepted.get(it, ())) for it in group.offers)
            group.experience.note(tokens / len(group.offers), group.time)
        self._groups = []

    def _group(self, batch: list[Sequence]) -> dict[Sequence, _Group]:
        """A relaxed output depends on its drafts, so such a row is planned as if it were alone and first."""
        groups, shared = {}, _Group(self._shared, self.costs.prices(len(batch)), len(batch), self._is_packed)
        self._groups = []
        for sequence in batch:
            if sequence.drafters and sequence.options.block_size is None:
                group = shared
                if sequence.options.beta > 1:
                    experience = self._private.setdefault(sequence, _Experience(private=True))
                    self._groups.append(group := _Group(experience, self.costs.prices(1), 1))
                group.offers[sequence], groups[sequence] = [], group
        self._groups += [shared] if shared.offers else []
        return groups

    @staticmethod
    def _ask(
        drafter: Drafter, batch: list[Sequence], groups: dict[Sequence, _Group]
    ) -> dict[Sequence, Draft]:
        outlooks = [groups[it].outlook(drafter) if it in groups else None for it in batch]
        limits = [
            min(it.options.block_size or (LONGEST_ADAPTIVE_DRAFT if outlook else 0), it.draft_room)
            for it, outlook in zip(batch, outlooks, strict=True)
        ]
        if isinstance(drafter, ModelDrafter):  # even at rest, since it keeps rows
            drafts = drafter.draft(batch, limits, outlooks)
            return dict(zip(batch, map(_within, drafts, limits), strict=True))
        try:
            drafts = drafter.draft(batch, limits) if any(limits) else [[] for _ in batch]
            return dict(zip(batch, map(_within, drafts, limits), strict=True))
        except Exception as error:  # a caller's drafter must not take other callers' rows with it
            for sequence in batch:
                sequence.drafter_fault = error
                sequence.finish("error", "Its drafter failed.")
            return {}


def _within(draft: list[int], limit: int) -> Draft:
    tokens = [int(token) for token in draft[:limit]]
    stated = draft.confidences if isinstance(draft, Draft) else [_UNSTATED_CONFIDENCE] * len(tokens)
    return Draft(tokens, stated[: len(tokens)])


def _combine(sequence: Sequence, offers: list[tuple[TrackRecord, Draft]]) -> tuple[list[int], list[float]]:
    """The most promising draft and its chances. Where drafters agree, the surer one counts."""
    rated = [(draft, record.chances(draft)) for record, draft in offers if draft]
    if not rated:
        return [], []
    for draft, chances in rated if len(rated) > 1 else ():
        for rival, theirs in rated:
            for at, (token, other) in enumerate(zip(draft, rival, strict=False)):
                if token != other:
                    break
                if theirs[at] > chances[at] > 0:
                    chances[at:] = [it * theirs[at] / chances[at] for it in chances[at:]]
    draft, chances = max(rated, key=lambda it: sum(it[1]))
    # A drafted EOS gains nothing, since the verifier gives its own token at that place anyway.
    end = next((at for at, token in enumerate(draft) if token in sequence.eos_tokens), len(draft))
    return draft[:end], chances[:end]
