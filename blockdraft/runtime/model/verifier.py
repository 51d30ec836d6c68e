"""The model itself, scoring blocks under its rules."""

import numpy as np
from numpy.typing import NDArray

from blockdraft.bundle import contract
from blockdraft.runtime.model.cached_model import CachedModel
from blockdraft.runtime.search.rules import RuleLists


class Verifier:
    def __init__(self, model: CachedModel, vocabulary: int) -> None:
        self.model, self._spare_token = model, vocabulary
        self.is_packed = contract.PACKED in model.decoder.inputs  # then padding costs little
        self.add, self.remove, self.reset = model.add, model.remove, model.reset

    def score(
        self, blocks: list[list[int]], positions: list[int], rules: list[RuleLists]
    ) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Write each row's block into the cache at its position; return the best tokens to follow each."""
        width = max(map(len, blocks))
        inputs = {}
        if self.is_packed:
            # ONNX Runtime multiplies a single query with another kernel, which sums in another order.
            # Quantising would turn that last bit into a whole step, and a token would depend on its block.
            padded_width = max(width, 2)
            inputs = _packing(list(map(len, blocks)), padded_width)
            blocks = [block + block[-1:] * (padded_width - len(block)) for block in blocks]
        asked, width = width, max(map(len, blocks))
        inputs[contract.BANNED] = _pad([it.banned for it in rules], width, self._spare_token)
        if contract.PENALISED in self.model.decoder.inputs:
            inputs[contract.PENALISED] = _pad([it.penalised for it in rules], width, self._spare_token)
        ids = np.empty((len(blocks), width, self.model.decoder.outputs[contract.BEST_IDS].width), np.int64)
        scores = np.empty(ids.shape, np.float32)
        self.model.run(blocks, positions, inputs, {contract.BEST_IDS: ids, contract.BEST_SCORES: scores})
        return ids[:, :asked], scores[:, :asked]


def _packing(lengths: list[int], width: int) -> dict[str, NDArray[np.int64]]:
    """Where the real tokens lie among the padded ones, and for each of those, which real one stands there."""
    is_real = np.arange(width) < np.array(lengths)[:, None]
    return {
        contract.PACKED: np.flatnonzero(is_real),
        contract.UNPACKED: is_real.cumsum().reshape(-1, width) - 1,
    }


def _pad(lists: list[list[list[int]]], width: int, filler: int) -> NDArray[np.int64]:
    longest = max((len(ids) for row in lists for ids in row), default=0)
    padded = np.full((len(lists), width, max(longest, 1)), filler, np.int64)
    for row, positions in enumerate(lists):
        for position, ids in enumerate(positions):
            padded[row, position, : len(ids)] = ids
    return padded
