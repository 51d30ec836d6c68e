"""Cutting a recording into windows, at pauses, so that the model never hears half of a word."""

from collections.abc import Iterator
from contextlib import closing

from blockdraft.speech.audio import Audio, Recording, Samples
from blockdraft.speech.features import POSITION
from blockdraft.speech.pauses import Loudness

_CUT_SHARE = 0.2  # A window ends at a pause in this last part of it.
_EARLY_COST = 0.02  # A pause that is a position earlier must be this many decibels quieter.


def next_window(recording: Recording, size: int) -> Samples:
    """Return at most `size` samples, or none at the end, without skipping them."""
    if len(samples := recording.peek(size + 1)) <= size:
        return samples
    end = size // POSITION
    return samples[: POSITION * Loudness(samples).pause(end - int(_CUT_SHARE * end), end, end, _EARLY_COST)]


def windows(audio: Audio, size: int) -> Iterator[Samples]:
    """Yield each window that is not silent."""
    with closing(Recording(audio)) as recording:
        while len(samples := next_window(recording, size)):
            recording.skip(len(samples))
            if not Loudness(samples).is_silent:
                yield samples
