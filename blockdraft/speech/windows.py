"""Where one window ends and the next begins.

Whisper drops or invents words where its sound ends in the middle of a sentence. So a window is *cut* at a
pause before its end. The model hears the rest too, but the words after the cut are left to the next window.
"""

from collections.abc import Iterator
from contextlib import closing

from blockdraft.speech.audio import Audio, Recording, Samples
from blockdraft.speech.features import POSITION
from blockdraft.speech.pauses import Loudness
from blockdraft.speech.timestamps import Span
from blockdraft.speech.words import TimedWord

_CUT_RANGE = (0.7, 0.96)  # The cut lies between these shares of a window.
_EARLY_COST = 0.02  # A pause that is a position earlier must be this many decibels quieter.
_SNAP = 25  # The model's times are rough, so they are matched with a pause within so many positions.
_SNAP_COST = 0.2
_LONGEST_WORD = 75


def next_window(recording: Recording, size: int) -> tuple[Samples, int]:
    """Return at most `size` samples without skipping them, and how many of them come before the cut."""
    if len(samples := recording.peek(size + 1)) <= size:
        return samples, len(samples)
    first, last = (int(share * size / POSITION) for share in _CUT_RANGE)
    return samples[:size], POSITION * Loudness(samples).pause(first, last, last, _EARLY_COST)


def spans_before_cut(spans: list[Span], loudness: Loudness, cut: int) -> list[Span] | None:
    """Return the spans that cover the window up to its cut, or None if only the times of words can tell."""
    closed = [span for span in spans if span.end is not None]
    ends, is_open = [span.end or 0 for span in closed], len(spans) > len(closed)
    if not closed:
        return spans if cut == len(loudness.levels) or not spans else None
    if cut < len(loudness.levels):
        nearest = min(ends, key=lambda end: abs(end - cut))
        is_at_cut = abs(nearest - cut) <= 2 * _SNAP and loudness.is_quiet(*sorted((nearest, cut)))
        return closed[: ends.index(nearest) + 1] if is_at_cut else None
    # The recording ends here. If the model says that nothing follows, only a distinct sound proves it wrong.
    return spans if ends[-1] + _SNAP > (loudness.loud if is_open else loudness.distinct).stop else None


def words_before_cut(words: list[TimedWord], loudness: Loudness, cut: int) -> tuple[int, int]:
    """Return how many words stand, and the positions that they cover. The cut moves out of a word."""
    if not words:
        return 0, cut
    last = words[-1]
    if last.end - last.start > _LONGEST_WORD:  # It has absorbed speech that the model left out.
        last = last._replace(
            end=loudness.pause(last.start + _SNAP // 2, last.start + _LONGEST_WORD, last.start, _SNAP_COST)
        )
    if last.end + _SNAP < min(loudness.loud.stop, cut):  # The model has stopped early.
        return len(words), loudness.pause(max(last.end, 1), last.end + _SNAP // 2, last.end, _SNAP_COST)
    words = [*words[:-1], last]
    count = sum(word.start + word.end < 2 * cut for word in words)
    earliest = min(words[count - 1].end, cut + _SNAP) if count else cut
    latest = max(words[count].start, cut - _SNAP, 1) if count < len(words) else cut
    return count, max(earliest, min(cut, latest))


def windows(audio: Audio, size: int) -> Iterator[Samples]:
    """Yield each window that is not silent, up to its cut."""
    with closing(Recording(audio)) as recording:
        while (window := next_window(recording, size))[1]:
            samples, cut = window
            silence = Loudness(samples).leading_silence * POSITION
            recording.skip(min(silence or cut, len(samples)))
            if not silence:
                yield samples[:cut]
