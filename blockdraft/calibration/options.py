"""Options of `calibrate`, checked when they are made."""

import math
from dataclasses import dataclass, field

from blockdraft.calibration.quality import METRICS
from blockdraft.errors import OptionError
from blockdraft.options import Options


@dataclass(frozen=True, kw_only=True)
class CalibrationOptions:
    precision: str | None = None  # a list with commas; None for all that the bundle holds
    minutes: float = 3.5
    max_quality_loss: float | None = None
    metric: str | None = None
    preset: str = "fast"
    checkpoint: str | None = None
    backend: str = "auto"
    threads: int | None = None
    engine_dir: str | None = None
    device_index: int = 0
    decoding: Options = field(default_factory=Options)  # Its languages and lengths apply.

    def __post_init__(self) -> None:
        if not 0 < self.minutes < math.inf:
            raise OptionError.invalid("minutes", self.minutes, "Give a positive number")
        if self.max_quality_loss is not None and not 0 <= self.max_quality_loss <= 100:
            raise OptionError.invalid("max_quality_loss", self.max_quality_loss, "Give points from 0 to 100")
        if self.metric not in (None, *METRICS):
            raise OptionError.unknown("metric", self.metric, METRICS)
        if not self.preset.strip():
            raise OptionError.invalid("preset", self.preset, "Give it a name")
