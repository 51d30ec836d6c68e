"""Where a window is loud and where it is quiet, so that it can be cut between words."""

import numpy as np
from numpy.typing import NDArray

from blockdraft.speech.audio import Samples
from blockdraft.speech.features import POSITION

_SILENT_DB = -85  # Nothing under this level of full scale is speech.
_PAUSE_LENGTHS = (5, 11, 21)  # A cut should be quiet for all of these counts of positions around it.
_VOICE_DB = 15  # A position is loud if it is within this of the window's usual peaks.


class Loudness:
    """The level of each position of a window, in decibels."""

    def __init__(self, samples: Samples) -> None:
        # Differences of samples leave out hum and any constant offset.
        changes = np.diff(samples, prepend=samples[:1])
        frames = np.pad(changes, (0, -len(changes) % POSITION)).reshape(-1, POSITION)
        self._power = np.square(frames).mean(1, dtype=float) + 1e-12
        self.levels = _decibels(self._power)
        self.is_loud = self.levels > max(np.percentile(self.levels, 90) - _VOICE_DB, _SILENT_DB)

    @property
    def is_silent(self) -> bool:
        return bool(self.levels.max() < _SILENT_DB)

    def pause(self, start: int, stop: int, near: int, cost: float) -> int:
        """Return the quietest place in a range. Each position's distance from `near` adds `cost` decibels."""
        means = (
            np.convolve(np.pad(self._power, size // 2, "edge"), np.ones(size) / size, "valid")
            for size in _PAUSE_LENGTHS
        )
        levels = np.mean([_decibels(mean) for mean in means], axis=0)
        places = np.arange(max(start, 0), min(stop, len(levels)))
        floor = np.percentile(self.levels, 90) - 40  # One pause is as good as another that is yet quieter.
        return int(places[np.argmin(np.maximum(levels[places], floor) + cost * np.abs(places - near))])

    def trimmed(self, start: int, stop: int) -> tuple[int, int]:
        """Return a range of positions without the pauses at its ends."""
        levels = self.levels[start:stop]
        heard = np.flatnonzero(levels >= levels.max(initial=-np.inf) - 25)
        return (start + int(heard[0]), start + int(heard[-1]) + 1) if len(heard) else (start, stop)


def _decibels(power: NDArray[np.float64]) -> NDArray[np.float64]:
    return 10 * np.log10(power)
