"""Whisper's rules for timestamps, and the segments that they mark."""

from typing import NamedTuple

from blockdraft.bundle.manifest import Manifest, Speech
from blockdraft.engines.rows import Ranges


class Span(NamedTuple):
    """A segment of a window's output. Times count positions of the source."""

    tokens: slice
    start: int
    end: int | None  # This is None if no timestamp closes it.


class Timestamps:
    def __init__(self, manifest: Manifest, speech: Speech) -> None:
        self._first, self._stop = speech.first_timestamp, manifest.model.target_vocabulary
        self._eos, self._no_timestamps = min(manifest.rules.eos_tokens), speech.no_timestamps
        self._latest_start = (
            self._stop if speech.max_initial_timestamp is None else speech.max_initial_timestamp
        )

    def allowed(self, tokens: list[int], heard: range = range(0)) -> Ranges:
        """A segment is text between two timestamps. Times rise, but one may start where the last ended.

        Two rules are ours, and depend on the positions at which something is `heard`. The first segment may
        wait for those. And one that opens among them must have text: Whisper would leave it out if it ran
        past the window's end, but the words before the cut are wanted.
        """
        if not tokens:
            return Ranges(
                0, 0, self._first, min(self._first + heard.start + self._latest_start + 1, self._stop)
            )
        if tokens[-1] < self._first:
            opening = next((token for token in reversed(tokens) if token >= self._first), self._first - 1)
            return Ranges(0, self._no_timestamps, opening + 1, self._stop)
        if len(tokens) == 1 or tokens[-2] >= self._first:
            must_speak = len(tokens) > 1 and tokens[-1] - self._first < heard.stop
            return Ranges(0, self._eos if must_speak else self._no_timestamps)
        return Ranges(self._eos, self._no_timestamps, tokens[-1], self._stop)

    def spans(self, tokens: list[int]) -> list[Span]:
        """Cut an output that has kept to the rules. Its last span may be only an opening timestamp."""
        marks = [index for index, token in enumerate(tokens) if token >= self._first]
        spans = [
            Span(slice(opening, closing + 1), tokens[opening] - self._first, tokens[closing] - self._first)
            for opening, closing in zip(marks[::2], marks[1::2], strict=False)
        ]
        if len(marks) % 2:
            spans.append(Span(slice(marks[-1], len(tokens)), tokens[marks[-1]] - self._first, None))
        return spans
