"""Text for a growing list of ids, in time linear in their number."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from blockdraft.text.tokenizer import Tokenizer

_WINDOW = 24  # ids; past this, the older half is dropped
_ANCHOR = 6  # characters


class StreamDecoder:
    """Decodes only a window of the latest ids, whose text gives the context that new ids need."""

    def __init__(self, tokenizer: Tokenizer, max_window: float = math.inf) -> None:
        """A window that reaches `max_window` is cut even if that may change the text."""
        self._tokenizer, self._max_window = tokenizer, max_window
        self.ids: list[int] = []
        self.length = 0  # So many characters have been returned.
        self._start = self._shown = 0  # the window's first id, and the length of its returned text

    def add(self, ids: list[int]) -> str:
        """Return the new text that no further id can change."""
        tokenizer = self._tokenizer
        self.ids += ids
        text = tokenizer.decode_stable(window := self.ids[self._start :])
        new = text[self._shown :]
        self._shown, self.length = self._shown + len(new), self.length + len(new)
        half, must_cut = len(window) // 2, len(window) >= self._max_window
        if must_cut or (len(window) > _WINDOW and tokenizer.is_context_free(window[:half])):
            # Its start may be cut inside a character or a word, but its end must be the same.
            kept = tokenizer.decode_stable(window[half:])
            if must_cut or (len(kept) > _ANCHOR and text[: self._shown].endswith(kept[-_ANCHOR:])):
                self._start, self._shown = self._start + half, len(kept)
        return new


class Span(NamedTuple):
    text: str
    drafted: bool | None  # False for the verifier's own tokens, and None for text that passed through


class SpanSplitter:
    """Splits an output's text by who chose its tokens. A character of several tokens goes with the last."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._decoder = StreamDecoder(tokenizer, 4 * _WINDOW)
        self._runs: list[tuple[int, bool]] = []  # where each starts in the text, and whether it was drafted

    @property
    def count(self) -> int:
        """Return the number of ids so far."""
        return len(self._decoder.ids)

    def add(self, ids: list[int], drafted: list[bool]) -> None:
        for token, is_drafted in zip(ids, drafted, strict=False):
            if not self._runs or self._runs[-1][1] != is_drafted:
                self._runs.append((self._decoder.length, is_drafted))
            self._decoder.add([token])

    def spans(self, text: str) -> list[Span]:
        """Split the text of the ids so far, or a prefix of it, into drafted and verified spans."""
        ends = [start for start, _ in self._runs[1:]] + [len(text)]
        spans = (
            Span(text[start:end], drafted) for (start, drafted), end in zip(self._runs, ends, strict=False)
        )
        return [span for span in spans if span.text]


def cut(spans: Iterable[Span], end: int, start: int = 0) -> list[Span]:
    """Return the spans that hold the characters from `start` to `end`."""
    kept, offset = [], 0
    for span in spans:
        if text := span.text[max(start - offset, 0) : max(end - offset, 0)]:
            kept.append(Span(text, span.drafted))
        offset += len(span.text)
    return kept
