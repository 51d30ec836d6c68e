"""What drafting and verifying cost at one batch size, in plain passes."""

from typing import NamedTuple

import numpy as np

from blockdraft.bundle.manifest import Costs

MAX_ADAPTIVE_DRAFT_LEN = 15


class Prices(NamedTuple):
    passes: list[float]  # The index is the number of drafted tokens in the pass.
    drafter: float  # This is one run of the bundle's drafter.
    token: float  # This is one more token, in a block of typical width.
    rows: int = 1
    source_tokens: int = 0  # The rows have this many in all.


class CostModel:
    def __init__(self, costs: Costs) -> None:
        self.costs, self._prices = costs, dict[int, Prices]()

    def prices(self, rows: int) -> Prices:
        if rows not in self._prices:
            costs = self.costs
            measured = [self._for_rows(rows, list(times)) for times in zip(*costs.passes, strict=True)]
            passes = np.interp(range(1, MAX_ADAPTIVE_DRAFT_LEN + 2), costs.widths, measured) / measured[0]
            drafter = self._for_rows(rows, costs.drafter) / measured[0] if costs.drafter else 0.0
            self._prices[rows] = Prices(passes.tolist(), drafter, float(passes[7] - 1) / 7)
        return self._prices[rows]

    def _for_rows(self, rows: int, times: list[float]) -> float:
        """Interpolate a time. Past the largest batch that was measured, follow the last two."""
        known = self.costs.rows
        if rows <= known[-1] or len(known) == 1:
            return float(np.interp(rows, known, times))
        return times[-1] + (rows - known[-1]) * max(times[-1] - times[-2], 0) / (known[-1] - known[-2])
