"""Drafters guess what the verifier will say next. A wrong guess costs time and changes nothing."""

from abc import ABC, abstractmethod

from blockdraft.options import Drafter
from blockdraft.runtime.drafting.acceptance import AcceptanceEstimate, AcceptanceStats
from blockdraft.runtime.drafting.costs import Prices
from blockdraft.runtime.drafting.draft import Draft
from blockdraft.runtime.model.verifier import Verifier
from blockdraft.runtime.search.sequence import Sequence

_DEFAULT_CONFIDENCE = 0.8


class Proposer(ABC):
    """A drafter as the planner knows it."""

    is_fallback = False  # so expensive that it is asked last, and only if the other drafts promise little

    @abstractmethod
    def draft(self, batch: list[Sequence], limits: list[int]) -> list[Draft]:
        """For each sequence, a chain of at most `limit` tokens to follow its `tokens`."""

    def propose(
        self, batch: list[Sequence], limits: list[int], estimates: list[AcceptanceEstimate | None]
    ) -> list[Draft]:
        """Called even with limits of 0, to keep its rows. An estimate says when more tokens would not pay."""
        return self.draft(batch, limits) if any(limits) else [Draft() for _ in batch]

    def clone(self, verifier: Verifier) -> "Proposer":
        """For another batch, which has this verifier."""
        return self

    def run_price(self, prices: Prices) -> float:
        """Of one run of its network."""
        return 0.0

    def should_draft(self, stats: AcceptanceStats, prices: Prices, throughput: float) -> bool:
        """Whether to ask it at this step."""
        return stats.should_draft(break_even=prices.token + self.run_price(prices))


class CallerDrafter(Proposer):
    """A caller's own drafter, which may overrun its limit or raise. Wrappers of one drafter are equal."""

    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CallerDrafter) and other._drafter is self._drafter

    def __hash__(self) -> int:
        return id(self._drafter)

    def draft(self, batch: list[Sequence], limits: list[int]) -> list[Draft]:
        try:
            drafts = self._drafter.draft(batch, limits)
            return [_truncated(draft, limit) for draft, limit in zip(drafts, limits, strict=True)]
        except Exception as error:  # it must not take other callers' rows with it
            for sequence in batch:
                sequence.drafter_error = error
            return [Draft() for _ in batch]


def _truncated(draft: list[int], limit: int) -> Draft:
    tokens = [int(token) for token in draft[:limit]]
    stated = draft.confidences[:limit] if isinstance(draft, Draft) else []
    return Draft(tokens, stated + [_DEFAULT_CONFIDENCE] * (len(tokens) - len(stated)))
