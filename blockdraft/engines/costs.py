"""What a pass costs: as `calibrate` measured it on this very set-up, or else by the engine's own estimate."""

import logging
from typing import NamedTuple

from blockdraft.bundle.manifest import Costs, Manifest, Setup

logger = logging.getLogger(__name__)

_ROWS, _WIDTHS = [1, 2, 4, 8, 16], list(range(1, 17))


class Roofline(NamedTuple):
    """A pass takes as long as its weights take to read or to multiply by. The unit is a pass of one token."""

    early_token: float  # One more token costs this while memory is the limit.
    token: float  # It costs this once arithmetic is the limit.
    fixed: float  # A pass that arithmetic limits costs this before its first token.
    row: float = 0.0  # One more row's attention costs this.
    drafter_run: float = 0.02  # A run of the drafter costs this besides its weights.

    def time(self, rows: int, width: int) -> float:
        tokens = rows * width
        products = max(1 + self.early_token * (tokens - 1), self.fixed + self.token * tokens)
        return products + self.row * (rows - 1)


# Nobody has measured a GPU's. It is estimated from the ratio of arithmetic to bandwidth.
GPU_ROOFLINE = Roofline(0.005, 0.005, 0.995, drafter_run=0.2)


def onnx_runtime_roofline(precision: str) -> Roofline:
    return Roofline(0.06, 0.11, 0.74, drafter_run=0.05) if precision == "int8" else Roofline(0.06, 0.08, 0.86)


def costs_on(manifest: Manifest, setup: Setup, roofline: Roofline) -> Costs:
    """Return the bundle's measured costs for this set-up, or else an estimate from the roofline."""
    if measured := dict(manifest.calibration.costs).get(setup):
        return measured
    passes, drafter = [[roofline.time(rows, width) for width in _WIDTHS] for rows in _ROWS], None
    if (spec := manifest.drafter) is not None:
        # A trained drafter's parameters are mostly embeddings that a run never reads.
        share = 0.01 if spec.trained else spec.parameters / manifest.model.parameters
        width = spec.block_size if spec.block_size and spec.kind in ("block", "fairseq") else 1
        drafter = [roofline.drafter_run + share * roofline.time(rows, width) for rows in _ROWS]
    return Costs(_ROWS, _WIDTHS, passes, drafter)


def warn_of_other_setup(manifest: Manifest, setup: Setup) -> None:
    if (known := dict(manifest.calibration.costs)) and setup not in known:
        other = max(known, key=lambda stored: stored.precision == setup.precision)
        cause = "with another drafter" if str(other) == str(setup) else f"on {other}, and this is {setup}"
        logger.warning(
            "Drafting by default costs: the bundle's were measured %s. Run `blockdraft calibrate`.", cause
        )
