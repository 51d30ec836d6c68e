"""The verifier's own decoder as its drafter, with INT8 weights. It needs no training, and suits any text."""

import numpy as np

from blockdraft.bundle import contract
from blockdraft.engines.base import Blocks, Quantised
from blockdraft.runtime.drafting.acceptance import AcceptanceStats, Estimates
from blockdraft.runtime.drafting.base import Proposer
from blockdraft.runtime.drafting.builder import DraftBuilder, Prediction, grow
from blockdraft.runtime.drafting.draft import Draft
from blockdraft.runtime.drafting.prices import Prices
from blockdraft.runtime.search.sequence import Sequence, shared_length

_CANDIDATES = 4
_TEMPERATURE = 0.05  # This is about INT8's error in a logit, so a probability is that of being the best.
_MAX_PRICE = 0.9  # A drafted and verified token may cost this many tokens at the current throughput.


class Int8Drafter(Proposer):
    """It runs on the verifier's own cache, past the accepted tokens, where the next pass overwrites it.

    So it needs no encoder, no memory for a row and no catching up.
    """

    is_fallback = True

    def __init__(self, quantised: Quantised) -> None:
        self.engine, self._price = quantised

    def run_price(self, prices: Prices) -> float:
        return self._price

    def should_draft(self, stats: AcceptanceStats, prices: Prices, throughput: float) -> bool:
        """For a few rows, a draft of one token can pay where a long one would not."""
        price = throughput * min(prices.token + self._price, (prices.passes[1] + self._price) / 2)
        return price < _MAX_PRICE and stats.should_draft(break_even=price)

    def draft(self, batch: list[Sequence], limits: list[int], estimates: Estimates) -> list[Draft]:
        if not any(limits):
            return [Draft() for _ in batch]
        builders = list(map(DraftBuilder, batch, limits, estimates))
        cached = {builder: builder.sequence.tokens[:-1] for builder in builders}

        def predict(growing: list[DraftBuilder]) -> list[Prediction]:
            # A lone hypothesis has no gaps, so a token's slot is its position.
            starts = [shared_length(cached[builder], builder.path) for builder in growing]
            tokens = [builder.path[start:] for builder, start in zip(growing, starts, strict=True)]
            cached.update((builder, builder.path) for builder in growing)
            return self._run(Blocks([builder.sequence.row for builder in growing], tokens, starts))

        grow(builders, predict)
        return [builder.draft for builder in builders]

    def _run(self, blocks: Blocks) -> list[Prediction]:
        shape = len(blocks.rows), 1, _CANDIDATES
        ids, logits = np.empty(shape, np.int64), np.empty(shape, np.float32)
        reads = np.array([[len(tokens) - 1] for tokens in blocks.tokens], np.int64)
        self.engine.run(
            blocks, {contract.READS: reads}, {contract.BEST_IDS: ids, contract.BEST_SCORES: logits}
        )
        with np.errstate(invalid="ignore"):
            weights = np.exp((logits[:, 0] - logits[:, 0, :1]) / _TEMPERATURE)
        return list(zip(ids[:, 0].tolist(), (weights / weights.sum(1, keepdims=True)).tolist(), strict=True))
