"""Sampling by Gumbel-max (arXiv 2408.07978). The noise is a function of seed, position and token id.

So the token at each position is fixed before any draft is seen, and a draft is accepted if it is that token.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockdraft.runtime.search.greedy import GreedySearch
from blockdraft.runtime.search.sequence import Sequence

_MIN_TEMPERATURE = 1e-30  # a lower one would overflow, and is as greedy
_FIRST_NUCLEUS = 256  # tokens that are sorted, unless the nucleus turns out to be larger


class SamplingSearch(GreedySearch):
    def __init__(self, sequence: Sequence) -> None:
        super().__init__(sequence, on_host=True)

    def _acceptable(self, node: int) -> list[int]:
        options, logits = self.sequence.options, self._reader.after_rules(node).astype(np.float64)
        assert options.seed is not None
        logits = (logits - logits.max()) / max(options.temperature, _MIN_TEMPERATURE)
        ids = np.arange(len(logits))
        if options.top_k and options.top_k < len(logits):
            ids = np.flatnonzero(logits >= np.partition(logits, -options.top_k)[-options.top_k])
        if options.top_p is not None and options.top_p < 1:
            ids = ids[_nucleus(np.exp(logits[ids]), options.top_p)]
        return [int(ids[np.argmax(logits[ids] + gumbel_noise(options.seed, self.sequence.generated, ids))])]


def gumbel_noise(seed: int, position: int, ids: NDArray[Any]) -> NDArray[np.float64]:
    key = _mix(_mix(np.array([seed % 2**64], np.uint64)) + np.uint64(position))
    bits = _mix(key + ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(12)
    return -np.log(-np.log((bits + 0.5) * 2.0**-52))


def _mix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser. Unlike a library's generator it takes any ids, and can never change."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def _nucleus(weights: NDArray[np.float64], top_p: float) -> NDArray[np.intp]:
    """Return the indices of the fewest heaviest tokens that hold `top_p` of the weight."""
    order, wanted = np.argpartition(-weights, min(_FIRST_NUCLEUS, len(weights)) - 1), top_p * weights.sum()
    if weights[order[:_FIRST_NUCLEUS]].sum() >= wanted:
        order = order[:_FIRST_NUCLEUS]
    order = order[np.argsort(-weights[order], kind="stable")]
    return order[: np.searchsorted(weights[order].cumsum(), wanted) + 1]
