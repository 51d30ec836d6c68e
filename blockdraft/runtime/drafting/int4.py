"""The verifier's own decoder as its drafter, in 4 bits. It needs no training, and suits any text."""

from blockdraft.engines.base import Blocks, ChainLimits, SelfDrafter
from blockdraft.runtime.drafting.acceptance import AcceptanceStats, Estimates
from blockdraft.runtime.drafting.base import Proposer
from blockdraft.runtime.drafting.builder import DraftBuilder
from blockdraft.runtime.drafting.chains import Chains, fed_tokens, grow_in_chains
from blockdraft.runtime.drafting.draft import Draft
from blockdraft.runtime.drafting.prices import Prices
from blockdraft.runtime.search.sequence import Sequence, shared_length

_MAX_PRICE = 0.9  # A drafted and verified token may cost this many tokens at the current throughput.


class Int4Drafter(Proposer):
    """It runs on the verifier's own cache, past the accepted tokens, where the next pass overwrites it.

    So it needs no encoder, no memory for a row and no catching up.
    """

    is_fallback = True

    def __init__(self, decoder: SelfDrafter) -> None:
        self.decoder = decoder

    def run_price(self, prices: Prices) -> float:
        return self.decoder.price

    def should_draft(self, stats: AcceptanceStats, prices: Prices, throughput: float) -> bool:
        """For a few rows, a draft of one token can pay where a long one would not."""
        run = self.run_price(prices)
        price = throughput * min(prices.token + run, (prices.passes[1] + run) / 2)
        return price < _MAX_PRICE and self.decoder.is_ready() and stats.should_draft(break_even=price)

    def draft(self, batch: list[Sequence], limits: list[int], estimates: Estimates) -> list[Draft]:
        if not any(limits):
            return [Draft() for _ in batch]
        builders = list(map(DraftBuilder, batch, limits, estimates))
        cached = {builder: builder.sequence.tokens[:-1] for builder in builders}

        def run(growing: list[DraftBuilder], limits: list[ChainLimits], threshold: float) -> Chains:
            # A lone hypothesis has no gaps, so a token's slot is its position.
            starts = [min(shared_length(cached[each], each.path), len(each.path) - 1) for each in growing]
            tokens = [builder.path[start:] for builder, start in zip(growing, starts, strict=True)]
            blocks = Blocks([builder.sequence.row for builder in growing], tokens, starts)
            chains = dict(zip(growing, self.decoder.draft(blocks, limits, threshold), strict=True))
            cached.update((builder, builder.path + fed_tokens(chain)) for builder, chain in chains.items())
            return chains

        grow_in_chains(builders, run)
        return [builder.draft for builder in builders]
