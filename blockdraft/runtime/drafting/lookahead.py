"""The verifier as its own drafter, as in Jacobi decoding. It pays where a second token is almost free."""

from blockdraft.runtime.drafting.acceptance import AcceptanceStats, Estimates
from blockdraft.runtime.drafting.base import Proposer
from blockdraft.runtime.drafting.draft import Draft
from blockdraft.runtime.drafting.prices import Prices
from blockdraft.runtime.search.sequence import Sequence

_CONFIDENCE = 0.1  # t5-base's acceptance rate on news
_MAX_ACCEPTANCE_RATE = 0.15


class LookaheadDrafter(Proposer):
    """What the verifier predicted after a rejected token may also follow the right one."""

    def draft(self, batch: list[Sequence], limits: list[int], estimates: Estimates) -> list[Draft]:
        drafts = []
        for sequence, limit in zip(batch, limits, strict=True):
            guesses = [token for token in sequence.next_candidates if token != sequence.tokens[-1]]
            guess = guesses[: min(limit, 1)]
            drafts.append(Draft(guess, [_CONFIDENCE] * len(guess)))
        return drafts

    def should_draft(self, stats: AcceptanceStats, prices: Prices, throughput: float) -> bool:
        return throughput * (prices.passes[1] - 1) < _MAX_ACCEPTANCE_RATE
