"""Where a window is loud and where it is quiet, so that it can be cut between words."""

import numpy as np
from numpy.typing import NDArray

from blockdraft.speech.audio import Samples
from blockdraft.speech.features import POSITION

_SILENT_DB = -85  # Nothing under this level of full scale is speech.
_PAUSE_LENGTHS = (5, 11, 21)  # A cut should be quiet for all of these counts of positions around it.
_VOICE_DB = 20  # A position is loud if it is within this of the window's usual peaks.
_NOISE_DB = 10  # It is distinct if it is also this far over the quiet ones.
_LEAD = 25  # So many silent positions stay before a sound.
_TRIM_DB = 30  # What is this far under the peak of a word or a segment is a pause.
_FLOOR_DB = 40  # A pause this far under the usual peaks is as good as any that is quieter.
_SYLLABLE, _WORD = 4, 15  # So many loud positions may be each of these.


class Loudness:
    """The level of each position of a window, in decibels."""

    def __init__(self, samples: Samples) -> None:
        # Differences of samples leave out hum and any constant offset.
        changes = np.diff(samples, prepend=samples[:1])
        frames = np.pad(changes, (0, -len(changes) % POSITION)).reshape(-1, POSITION)
        self._power = np.square(frames).mean(1, dtype=float) + 1e-12
        self.levels = _decibels(self._power)
        floor, self._peaks = np.percentile(self.levels, [10, 90])
        is_loud = self._is_loud = self.levels > max(self._peaks - _VOICE_DB, _SILENT_DB)
        # Any speech lies within the first. The second leaves out steady noise, and what that drowns.
        self.loud, self.distinct = _extent(is_loud), _extent(is_loud & (self.levels > floor + _NOISE_DB))

    @property
    def leading_silence(self) -> int:
        """Return the positions to skip, if any. Whisper must start its first segment within a second."""
        if not len(audible := np.flatnonzero(self.levels > _SILENT_DB)):
            return len(self.levels)
        return int(audible[0]) - _LEAD if audible[0] > 2 * _LEAD else 0

    def is_quiet(self, start: int, stop: int) -> bool:
        return bool(self._is_loud[start:stop].sum() < _SYLLABLE)

    def pause(self, start: int, stop: int, near: int, cost: float) -> int:
        """Return the quietest place in a range. Each position's distance from `near` adds `cost` decibels."""
        means = (
            np.convolve(np.pad(self._power, size // 2, "edge"), np.ones(size) / size, "valid")
            for size in _PAUSE_LENGTHS
        )
        levels = np.mean([_decibels(mean) for mean in means], axis=0)
        places = np.arange(max(start, 0), min(stop, len(levels)))
        floor = self._peaks - _FLOOR_DB
        return int(places[np.argmin(np.maximum(levels[places], floor) + cost * np.abs(places - near))])

    def trimmed(self, start: int, stop: int) -> tuple[int, int]:
        """Return a range of positions without the pauses at its ends."""
        levels = self.levels[start:stop]
        heard = np.flatnonzero(levels >= levels.max(initial=-np.inf) - _TRIM_DB)
        return (start + int(heard[0]), start + int(heard[-1]) + 1) if len(heard) else (start, stop)


def _extent(is_heard: NDArray[np.bool_]) -> range:
    """Return the positions from the first that is heard to the last at which a word could still start."""
    heard = np.flatnonzero(is_heard)
    return range(heard[0], heard[-_WORD]) if len(heard) >= _WORD else range(0)


def _decibels(power: NDArray[np.float64]) -> NDArray[np.float64]:
    return 10 * np.log10(power)
