"""Cutting a recording into windows, at pauses, so that the model never hears half of a word."""

from collections.abc import Iterator
from contextlib import closing

from blockdraft.speech.audio import Audio, Recording, Samples
from blockdraft.speech.features import POSITION
from blockdraft.speech.pauses import Loudness
from blockdraft.speech.timestamps import Span

_CUT_SHARE = 0.3  # A window ends at a pause in this last part of it.
_MARGIN = 0.03  # Silence fills this much after it, or Whisper would take its last word to be cut off.
_EARLY_COST = 0.02  # A pause that is a position earlier must be this many decibels quieter.
_SNAP = 25  # Timestamps are rough, so the next window starts at a pause within so many positions of one.
_SNAP_COST = 0.2


def next_window(recording: Recording, size: int) -> Samples:
    """Return at most `size` samples, or none at the end, without skipping them."""
    if len(samples := recording.peek(size + 1)) <= size:
        return samples
    end = int(size * (1 - _MARGIN)) // POSITION
    return samples[: POSITION * Loudness(samples).pause(end - int(_CUT_SHARE * end), end, end, _EARLY_COST)]


def finished_spans(spans: list[Span], is_cut_short: bool, loudness: Loudness) -> tuple[list[Span], int]:
    """Return the spans that stand, and the positions that they cover. The next window has the rest."""
    closed, whole = [span for span in spans if span.end is not None], len(loudness.levels)
    if not closed:
        return spans, whole
    last, end = spans[-1], closed[-1].end or 0
    if last.end is None and last.tokens.stop - last.tokens.start > 1 and not is_cut_short:
        return spans, whole  # The last text simply lacks its closing timestamp.
    # The model's word that nothing follows is doubted only if something clearly does.
    if end + _SNAP > (loudness.loud if last.end is None else loudness.distinct).stop:
        return closed, whole
    return closed, loudness.pause(max(end - _SNAP, 1), end + _SNAP, end, _SNAP_COST)


def windows(audio: Audio, size: int) -> Iterator[Samples]:
    """Yield each window that is not silent."""
    with closing(Recording(audio)) as recording:
        while len(samples := next_window(recording, size)):
            silence = Loudness(samples).leading_silence * POSITION
            recording.skip(min(silence or len(samples), len(samples)))
            if not silence:
                yield samples
