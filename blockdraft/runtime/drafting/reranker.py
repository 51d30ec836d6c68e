"""A block drafter's light sequential head.

One run predicts each position of a block without knowing the tokens before it. This head, a small network
over the last few tokens of a path, reweights a position's candidates on the host. `training/network.py` has
its twin.
"""

from pathlib import Path

import numpy as np

from blockdraft.bundle.contract import RERANKER_CONTEXT as CONTEXT
from blockdraft.runtime.drafting.builder import Prediction

_MIN_PROB = 1e-9
_KEPT = 6  # a tree hardly ever takes more children of one node


class Reranker:
    def __init__(self, path: Path) -> None:
        with np.load(path) as arrays:
            self._embedding, self._up, self._down = arrays["embedding"], arrays["up"], arrays["down"]

    def rerank(self, path: list[int], ids: list[int], probs: list[float]) -> Prediction:
        distinct = dict(zip(ids[::-1], probs[::-1], strict=True))  # a token's first probability is its whole
        # The last row of the embedding stands for all other tokens.
        ids, priors = [*distinct, -1], np.array([*distinct.values(), 1 - sum(distinct.values())], np.float32)
        priors, context = priors.clip(_MIN_PROB), (path[:1] * CONTEXT + path[-CONTEXT:])[-CONTEXT:]
        rows = self._embedding[context + ids]
        inputs = np.concatenate([rows[:CONTEXT].ravel(), priors @ rows[CONTEXT:]])
        # `vecdot` never wakes BLAS's threads, which would compete with the engine's.
        query = np.vecdot(self._down, np.vecdot(self._up, inputs).clip(0))
        scores = rows[CONTEXT:] @ query * len(query) ** -0.5
        weights = priors * np.exp(scores - scores.max())
        best = np.argsort(-weights[:-1])[:_KEPT]
        return [ids[index] for index in best], (weights[best] / weights.sum()).tolist()
