"""How many drafted tokens a pass verifies: a fixed number, or as many as pay.

Time is counted in plain passes, and no clock is read. A unit of it is worth `throughput` tokens a row, so
a drafted token pays if its probability of acceptance is above `throughput` times its price.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from itertools import accumulate, zip_longest

from blockdraft.engines.rows import Tree
from blockdraft.runtime.drafting.acceptance import FULL_TREE, AcceptanceEstimate, AcceptanceStats
from blockdraft.runtime.drafting.base import Proposer
from blockdraft.runtime.drafting.draft import Draft
from blockdraft.runtime.drafting.merging import Candidates, Proposal
from blockdraft.runtime.drafting.prices import MAX_ADAPTIVE_DRAFT_LEN, Prices
from blockdraft.runtime.search.sequence import Sequence

_WINDOW = 30  # steps
_SMALL_BATCH = 5  # rows
_TYPICAL_DRAFT_LEN = 5
_MAX_DRAFTERS = 16  # a caller may bring a new one with each request


class PlannerStats:
    """Each drafter's acceptance, and the recent speed."""

    def __init__(self, *, warmed_up: bool = False) -> None:
        self._warmed_up, self._drafters = warmed_up, dict[Proposer, AcceptanceStats]()
        self.rows = 1  # The current pass has this many.
        # Drafting gains less the more rows share a pass, so small batches each have a speed of their own.
        self._speeds = [(2.5, 1.5), *[(1.0, 1.0)] * (_SMALL_BATCH - 1)]  # tokens, and time

    @property
    def throughput(self) -> float:
        """Return the recent tokens a row in one unit of time, but at least that of plain decoding."""
        tokens, time = self._speeds[min(self.rows, _SMALL_BATCH) - 1]
        return max(tokens / time, 1)

    def of(self, drafter: Proposer) -> AcceptanceStats:
        if drafter not in self._drafters:
            if len(self._drafters) == _MAX_DRAFTERS:
                del self._drafters[next(iter(self._drafters))]
            self._drafters[drafter] = AcceptanceStats(warmed_up=self._warmed_up)
        return self._drafters[drafter]

    def observe_step(self, tokens_per_row: float, time: float) -> None:
        tokens, spent = self._speeds[index := min(self.rows, _SMALL_BATCH) - 1]
        self._speeds[index] = tokens + (tokens_per_row - tokens) / _WINDOW, spent + (time - spent) / _WINDOW


@dataclass(eq=False)
class Budget(ABC):
    """The drafts of one step, for sequences that are planned together."""

    stats: PlannerStats
    prices: Prices
    branching: bool  # if not, only each sequence's likeliest chain is verified
    drafts: dict[Sequence, dict[Proposer, Draft]] = field(default_factory=dict)
    _starts: dict[Sequence, int] = field(default_factory=dict)

    def add(self, sequence: Sequence, drafters: list[Proposer]) -> None:
        self.drafts[sequence] = {drafter: Draft() for drafter in drafters}
        self._starts[sequence] = len(sequence.tokens)

    @abstractmethod
    def ask(self, drafter: Proposer, sequence: Sequence) -> tuple[int, AcceptanceEstimate | None]:
        """Return the longest draft to ask for, and when the drafter may stop short of it."""

    @abstractmethod
    def select(self, free_width: int) -> dict[Sequence, Tree]:
        """Choose the tokens to verify. Other rows have widened the pass to `free_width` drafted tokens."""

    def learn(self) -> None:
        """Learn from the tokens that the pass has added."""
        for sequence, drafts in self.drafts.items():
            accepted = sequence.tokens[self._starts[sequence] :]
            for drafter, draft in drafts.items():
                self.stats.of(drafter).observe(draft, accepted)

    def _proposals(self, sequence: Sequence) -> list[Proposal]:
        drafts = self.drafts[sequence].items()
        return [
            (draft, self.stats.of(drafter).path_probs(draft) if draft.tokens else [])
            for drafter, draft in drafts
        ]

    @property
    def _break_even(self) -> float:
        """Return the path probability above which a token pays for being verified."""
        return self.stats.throughput * self.prices.token


class FixedBudget(Budget):
    """Verifies `block_size` tokens of a sequence's first drafter, or others' tokens that are likelier."""

    def ask(self, drafter: Proposer, sequence: Sequence) -> tuple[int, AcceptanceEstimate | None]:
        is_tree = self.branching and sequence.options.beta == 1
        return sequence.options.block_size or 0, FULL_TREE if is_tree else None

    def select(self, free_width: int) -> dict[Sequence, Tree]:
        trees = {}
        for sequence, drafts in list(self.drafts.items()):
            if len(drafts) <= 1:  # there is nothing to choose, and so nothing to learn
                draft = next(iter(self.drafts.pop(sequence).values()), Draft())
                if draft.is_chain:
                    trees[sequence] = Tree.chain([sequence.tokens[-1], *draft.tokens])
                    continue
                proposals = [(draft, FULL_TREE.stats.path_probs(draft))]
            else:
                proposals = self._proposals(sequence)
            for _, probs in proposals[1:]:
                probs[:] = [prob if prob > self._break_even else 0 for prob in probs]
            candidates = Candidates(sequence, proposals, branching=self.branching)
            trees[sequence] = candidates.best(sequence.options.block_size or 0)
        return trees


@dataclass(eq=False)
class AdaptiveBudget(Budget):
    """Verifies the tokens that promise the highest throughput."""

    rows: int = 1  # The whole pass has this many.
    skips_padding: bool = False
    _estimates: dict[Proposer, AcceptanceEstimate | None] = field(default_factory=dict)
    _pass_time: float = 0.0

    def ask(self, drafter: Proposer, sequence: Sequence) -> tuple[int, AcceptanceEstimate | None]:
        if drafter not in self._estimates:
            stats, prices, throughput = self.stats.of(drafter), self.prices, self.stats.throughput
            price = prices.token + drafter.run_price(prices)  # One more token costs this.
            threshold = self.rows * throughput * price / max(stats.acceptance_rate, 0.1)
            could_pay = drafter.is_fallback and throughput * price < 1
            bar = max(throughput, self._promised()) if could_pay else throughput
            is_asked = drafter.should_draft(stats, prices, bar)
            floor = throughput * (prices.passes[1] - 1)
            estimate = AcceptanceEstimate(stats, threshold, self.branching, floor)
            self._estimates[drafter] = estimate if is_asked else None
        return MAX_ADAPTIVE_DRAFT_LEN if self._estimates[drafter] else 0, self._estimates[drafter]

    def _promised(self) -> float:
        """Return the throughput of a pass with the drafts so far."""
        tokens = 0.0
        for sequence in self.drafts:
            best = max((probs for _, probs in self._proposals(sequence)), key=sum)
            tokens += 1 + sum(best[:_TYPICAL_DRAFT_LEN])
        return tokens / len(self.drafts) / self.prices.passes[_TYPICAL_DRAFT_LEN]

    def select(self, free_width: int) -> dict[Sequence, Tree]:
        candidates = [Candidates(seq, self._proposals(seq), branching=self.branching) for seq in self.drafts]
        probs = [row.probs[:MAX_ADAPTIVE_DRAFT_LEN] for row in candidates]
        if self.skips_padding and self.rows > 1:  # each token pays for itself
            counts = [sum(map(self._break_even.__lt__, row)) for row in probs]
            self._pass_time = 1 + self.prices.token * sum(counts) / self.rows
        else:  # all rows are padded to one width
            passes, free_width = self.prices.passes, min(free_width, MAX_ADAPTIVE_DRAFT_LEN)
            expected = accumulate(map(sum, zip_longest(*probs, fillvalue=0)), initial=0)  # tokens, by width
            worth = self.rows * self.stats.throughput
            profits = [
                tokens - worth * passes[max(width, free_width)] for width, tokens in enumerate(expected)
            ]
            counts = [profits.index(max(profits))] * len(probs)
            self._pass_time = passes[max(counts[0], free_width)]
        return dict(zip(self.drafts, map(Candidates.best, candidates, counts), strict=True))

    def learn(self) -> None:
        super().learn()
        drafting = sum(
            drafter.run_price(self.prices)
            * max(own[drafter].runs for own in self.drafts.values() if drafter in own)
            for drafter in self._estimates
        )
        tokens = sum(len(sequence.tokens) - start for sequence, start in self._starts.items())
        self.stats.observe_step(tokens / len(self.drafts), drafting + self._pass_time)
