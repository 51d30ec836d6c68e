"""What a pass costs, from calibration on this very set-up or else from defaults."""

import logging
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from blockdraft.bundle.manifest import FUSED, Costs, Manifest, Setup

logger = logging.getLogger(__name__)

MAX_ADAPTIVE_DRAFT_LEN = 15
_MIN_PASS_MS = 3.0  # as estimated; below it, the time outside the weights dominates


class Roofline(NamedTuple):
    """In passes of one token. A pass takes as long as its weights take to read, or to multiply by."""

    early_token: float  # one more token, while memory is the limit
    token: float  # once arithmetic is
    fixed: float  # of a pass that arithmetic limits
    row: float = 0.0  # one more row's attention
    drafter_run: float = 0.02  # besides the drafter's weights
    ms_per_parameter: float = 5e-8  # roughly, of the pass of one token

    def time(self, rows: int, width: int) -> float:
        tokens = rows * width
        return max(1 + self.early_token * (tokens - 1), self.fixed + self.token * tokens) + self.row * (
            rows - 1
        )


GPU = Roofline(0.005, 0.005, 0.995, drafter_run=0.2)  # estimated from its ratio of arithmetic to bandwidth
ONNX_RUNTIME = {"fp32": Roofline(0.06, 0.08, 0.86), "int8": Roofline(0.06, 0.11, 0.74, drafter_run=0.05)}
_FUSED_TOKEN = {"avx512": 0.12, "avx2": 0.18, "portable": 0.6}  # with weights of 16 bits


def fused_roofline(instruction_set: str, weight_bytes: float) -> Roofline:
    """For so many bytes a weight. INT8 multiplies faster too, and so differs less than its size suggests."""
    token = _FUSED_TOKEN[instruction_set] * (0.85 if weight_bytes < 1.5 else 2 / weight_bytes)
    row, drafter_run = 0.08 / weight_bytes, 0.04 / weight_bytes
    return Roofline(0.02, token, 0.35, row, drafter_run, ms_per_parameter=2.5e-8 * weight_bytes)


class Prices(NamedTuple):
    """For one number of rows, in plain passes of that many rows."""

    passes: list[float]  # by the number of drafted tokens
    drafter: float  # one run of the bundle's drafter
    token: float  # one more token, in a block of typical width
    millisecond: float  # of Python

    def of_width(self, width: int) -> float:
        """A pass of so many tokens a row. Past the table, along the line through its second half."""
        last, half = len(self.passes), len(self.passes) // 2
        slope = max(self.passes[-1] - self.passes[half - 1], 0) / (last - half)
        return self.passes[min(width, last) - 1] + max(width - last, 0) * slope


class CostModel:
    def __init__(self, costs: Costs, *, measured: bool = False, unit_ms: float = 1.0) -> None:
        self.costs, self.measured, self._unit_ms = costs, measured, unit_ms
        self.relaxed_prices: Prices | None = None  # if relaxed verification has its own
        self._prices: dict[int, Prices] = {}

    @classmethod
    def of(cls, manifest: Manifest, setup: Setup, roofline: Roofline) -> "CostModel":
        known = dict(manifest.calibration.costs)
        if setup in known:
            return cls(known[setup], measured=True)
        if known:
            other = max(known, key=lambda stored: stored.precision == setup.precision)
            cause = "with another drafter" if str(other) == str(setup) else f"on {other}, and this is {setup}"
            logger.warning(
                "Drafting by default costs: the bundle's were measured %s. Run `blockdraft calibrate`.", cause
            )
        pass_ms = max(roofline.ms_per_parameter * manifest.model.parameters, _MIN_PASS_MS)
        model = cls(default_costs(manifest, roofline), unit_ms=pass_ms)
        # A relaxed output depends on its drafts, so it is planned as on ONNX Runtime.
        if setup.backend == FUSED:
            default = default_costs(manifest, ONNX_RUNTIME[setup.precision])
            model.relaxed_prices = cls(known.get(replace(setup, backend="onnxruntime"), default)).prices(1)
        return model

    def prices(self, rows: int) -> Prices:
        if rows not in self._prices:
            costs = self.costs
            measured = [self._for_rows(rows, list(times)) for times in zip(*costs.passes, strict=True)]
            passes = np.interp(range(1, MAX_ADAPTIVE_DRAFT_LEN + 2), costs.widths, measured) / measured[0]
            drafter = self._for_rows(rows, costs.drafter) / measured[0] if costs.drafter else 0.0
            millisecond = 1 / (measured[0] * self._unit_ms)
            self._prices[rows] = Prices(passes.tolist(), drafter, float(passes[7] - 1) / 7, millisecond)
        return self._prices[rows]

    def _for_rows(self, rows: int, times: list[float]) -> float:
        """Past the largest batch that was measured, along the line through the last two."""
        known = self.costs.rows
        if rows <= known[-1] or len(known) == 1:
            return float(np.interp(rows, known, times))
        return times[-1] + (rows - known[-1]) * max(times[-1] - times[-2], 0) / (known[-1] - known[-2])


def default_costs(manifest: Manifest, roofline: Roofline) -> Costs:
    rows, widths, drafter = [1, 2, 4, 8, 16], list(range(1, MAX_ADAPTIVE_DRAFT_LEN + 2)), None
    passes = [[roofline.time(count, width) for width in widths] for count in rows]
    if (spec := manifest.drafter) is not None:
        # A trained drafter's parameters are mostly embeddings that a run never reads.
        share = 0.01 if spec.trained else spec.parameters / manifest.model.parameters
        width = spec.block_size if spec.block_size and spec.kind in ("block", "fairseq") else 1
        drafter = [roofline.drafter_run + share * roofline.time(count, width) for count in rows]
    return Costs(rows, widths, passes, drafter)
