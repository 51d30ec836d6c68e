"""The verifier's own decoder as its drafter, in 4 bits. It needs no training, and suits any text."""

from blockdraft.engines.drafts import SelfDrafter
from blockdraft.runtime.drafting.acceptance import AcceptanceStats, Estimates
from blockdraft.runtime.drafting.base import Proposer
from blockdraft.runtime.drafting.builder import DraftBuilder, grow_in_engine
from blockdraft.runtime.drafting.draft import Draft
from blockdraft.runtime.drafting.prices import Prices
from blockdraft.runtime.search.sequence import Sequence

_MAX_PRICE = 0.95  # A drafted and verified token may cost this many tokens at the current throughput.


class Int4Drafter(Proposer):
    """It runs on the verifier's own cache, past the accepted tokens, where the next pass overwrites it.

    So it needs no encoder, no memory for a row and no catching up.
    """

    is_fallback = True

    def __init__(self, decoder: SelfDrafter) -> None:
        self.decoder = decoder

    def run_price(self, prices: Prices) -> float:
        return self.decoder.price(prices.rows, prices.source_tokens)

    def should_draft(self, stats: AcceptanceStats, prices: Prices, throughput: float) -> bool:
        """For a few rows, a draft of one token can pay where a long one would not."""
        run = self.run_price(prices)
        price = throughput * min(prices.token + run, (prices.passes[1] + run) / 2)
        return price < _MAX_PRICE and self.decoder.is_ready() and stats.should_draft(break_even=price)

    def draft(self, batch: list[Sequence], limits: list[int], estimates: Estimates) -> list[Draft]:
        if not any(limits):
            return [Draft() for _ in batch]
        builders = list(map(DraftBuilder, batch, limits, estimates))
        # A lone hypothesis has no gaps, so a token's slot is its position.
        rows, starts = [sequence.row for sequence in batch], [sequence.generated for sequence in batch]
        grow_in_engine(builders, rows, starts, self.decoder.grow)
        return [builder.draft for builder in builders]
