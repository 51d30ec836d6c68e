"""Measuring precision and decoding settings on a user's text and machine. Needs the `export` extra."""

from blockdraft.extras import require_extra

require_extra("cpu", "export")

from blockdraft.calibration.findings import Findings  # noqa: E402
from blockdraft.calibration.options import CalibrationOptions  # noqa: E402
from blockdraft.calibration.pipeline import calibrate_bundle  # noqa: E402

__all__ = ["CalibrationOptions", "Findings", "calibrate_bundle"]
