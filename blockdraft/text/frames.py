"""Showing a sentence to the model as a quotation, and taking its translation out of the frame again.

Models learn from misaligned web pages to invent a review for some sentences, and from news to translate a
quotation faithfully. So a frame is a better second attempt than beams, which only invent more fluently.
"""

from bisect import bisect_left
from dataclasses import replace
from functools import partial

import regex

from blockdraft.text.output import Output, Render
from blockdraft.text.streaming import Span, cut

NO_FRAME = "{}"

_FRAMES = {"en": ('He said: "{}"', 'The minister said: "{}"')}
_IN_ANY_LANGUAGE = ('Anna: "{}"',)
_COLON = regex.compile(r"[:\uff1a]")
_OPENING = regex.compile(r"""\s*["“„«「]\s*""")
_CLOSING = regex.compile(r"""\s*["“”»」](?P<stop>[.。]?)\s*\Z""", regex.REVERSE)
_MAX_FRAME = 40  # characters


def frames_for(language: str | None) -> tuple[str, ...]:
    return _FRAMES.get(language or "", _IN_ANY_LANGUAGE)


def unframed(output: Output, source: str, render: Render) -> Output | None:
    """Return the output for the quotation alone, or None if the model has not kept the frame."""
    colon = _COLON.search(output.written, 0, _MAX_FRAME)
    if colon is None or not _OPENING.match(output.written, colon.end()):
        return None
    tokens, decode = output.tokens, output.tokenizer.decode
    start = bisect_left(
        range(len(tokens)), True, key=lambda count: bool(_COLON.search(decode(tokens[:count])))
    )
    return replace(output.between(start, len(tokens)), render=partial(_rendered, source, render))


def without_quotes(source: str, written: list[Span]) -> list[Span]:
    """A stop that follows the closing quote is kept if the sentence needs it."""
    text = "".join(span.text for span in written)
    start = opening.end() if (opening := _OPENING.match(text)) else 0
    if (closing := _CLOSING.search(text, start)) is None:
        return cut(written, len(text), start)
    needs_stop = text[closing.start() - 1].isalnum() and source.endswith((".", "。"))
    stop = cut(written, closing.end("stop"), closing.start("stop")) if needs_stop else []
    return cut(written, closing.start(), start) + stop


def _rendered(source: str, render: Render, written: list[Span]) -> list[Span]:
    return render(without_quotes(source, written))
