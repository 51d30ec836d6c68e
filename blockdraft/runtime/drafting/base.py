"""Drafters guess what the verifier will say next. A wrong guess costs time and changes nothing."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from itertools import islice

from blockdraft.engines.rows import Features
from blockdraft.options import Drafter
from blockdraft.runtime.drafting.acceptance import AcceptanceStats, Estimates
from blockdraft.runtime.drafting.draft import Draft
from blockdraft.runtime.drafting.prices import Prices
from blockdraft.runtime.search.sequence import Sequence

_DEFAULT_CONFIDENCE = 0.8


class Proposer(ABC):
    """A drafter as the planner knows it."""

    is_fallback = (
        False  # A fallback is so expensive that it is asked only if the other drafts promise little.
    )

    def encode(self, states: Mapping[Sequence, Features | None]) -> None:  # noqa: B027
        """Prepare for new sequences, given the verifier's encoder states. Any thread may call this."""

    @abstractmethod
    def draft(self, batch: list[Sequence], limits: list[int], estimates: Estimates) -> list[Draft]:
        """Return at most `limit` tokens for each sequence. An estimate says when more would not pay."""

    def remove(self, sequence: Sequence) -> None:  # noqa: B027
        """Free what `encode` made for the sequence."""

    def run_price(self, prices: Prices) -> float:
        """Return the price of one run of its network."""
        return 0.0

    def should_draft(self, stats: AcceptanceStats, prices: Prices, throughput: float) -> bool:
        """Return whether to ask it at this step."""
        return stats.should_draft(break_even=prices.token + self.run_price(prices))


class CallerDrafter(Proposer):
    """A caller's own drafter, which may overrun its limit or raise. Wrappers of one drafter are equal."""

    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CallerDrafter) and other._drafter is self._drafter

    def __hash__(self) -> int:
        return id(self._drafter)

    def draft(self, batch: list[Sequence], limits: list[int], estimates: Estimates) -> list[Draft]:
        try:
            drafts = self._drafter.draft(batch, limits) if any(limits) else [[] for _ in batch]
            chains = [
                list(map(int, islice(draft, limit))) for draft, limit in zip(drafts, limits, strict=True)
            ]
        except BaseException as error:  # It must not take other callers' rows with it.
            for sequence in batch:
                sequence.drafter_error = error
            chains = [[] for _ in batch]
        return [Draft(chain, [_DEFAULT_CONFIDENCE] * len(chain)) for chain in chains]
