"""A document is a skeleton, which passes through unchanged, and segments, which the model reads."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import regex

from blockdraft.text.documents.markup import Markup
from blockdraft.text.documents.segment import Mark, Segment
from blockdraft.text.documents.spans import with_spans
from blockdraft.text.sentences import has_words, is_sentence

__all__ = ["Mark", "Markup", "Reader", "Segment", "find_marks", "read_document"]

Splitter = Callable[[str], list[str]]  # returns sentences and the space around them, which join to the text

_LINE_BREAK = regex.compile(r"[\r\n]+")
_SENTENCE_END = regex.compile(r"""\p{Sentence_Terminal}["'”»)]*\s*\Z""", regex.REVERSE)
_PROSE = Markup()


@dataclass(frozen=True)
class Reader:
    """How a format is read."""

    markup: Callable[[str], list[Mark]] = _PROSE  # finds the format's own syntax, if spans are protected
    splits_lines: bool = False  # whether every line break ends a sentence


def read_document(
    text: str, *, protect: bool, split: Splitter | None, reader: Reader | None = None
) -> Iterator[str | Segment]:
    """Yield the skeleton's strings and the segments, in order. Together they spell `text`."""
    for block in _blocks(text, reader or Reader(), protect=protect):
        for piece in _sentences(block, split) if split and has_words(block.blanked()) else [block]:
            start, end = _core(piece)
            parts = piece.text[:start], piece.part(start, end) if end else "", piece.text[end:]
            yield from (part for part in parts if part)


def find_marks(text: str) -> list[Mark]:
    """Return every span that would be protected in plain text."""
    return list(with_spans(Segment(text, _PROSE(text))).marks)


def _blocks(text: str, reader: Reader, *, protect: bool) -> Iterator[Segment]:
    """Cut where the format ends a sentence, and around an emoji or a lone tag that follows a sentence."""
    whole = Segment(text, reader.markup(text) if protect else ())
    cuts = [at for mark in whole.marks if mark.splits for at in (mark.start, mark.end)]
    if reader.splits_lines:
        cuts += (found.end() for found in _LINE_BREAK.finditer(whole.blanked()))
    for block in map(with_spans, whole.cut(cuts)) if protect else whole.cut(cuts):
        between, before = [], 0
        for mark in block.marks:
            if not (mark.is_word or mark.depth) and _SENTENCE_END.search(block.text, before, mark.start):
                between += [mark.start, mark.end]
            before = mark.end
        yield from block.cut(between)


def _sentences(block: Segment, split: Splitter) -> Iterator[Segment]:
    """Cut into sentences. Each keeps the tags that open just before it and that close just after it."""
    openings = {mark.start for mark in block.marks if mark.depth > 0}
    cuts, start, before = set(), 0, 0  # `before` is where the last sentence ended
    for piece in split(block.blanked("X")):
        if not piece.isspace():
            if before:
                cuts.add(next((at for at in range(before, start) if at in openings), start))
            before = start + len(piece)
        start += len(piece)
    return block.cut(cuts.difference(*(range(mark.start + 1, mark.end) for mark in block.marks)))


def _core(piece: Segment) -> tuple[int, int]:
    """Return the range without the space, emoji and tags at either end, unless a tag's partner is in it."""
    if not is_sentence(piece.blanked().strip()):
        return 0, 0
    marks, filled = piece.marks, piece.blanked("X")
    start, end = first, last = len(filled) - len(filled.lstrip()), len(filled.rstrip())
    for index, other in piece.partners().items():
        if first <= marks[other].start < last:
            start, end = min(start, marks[index].start), max(end, marks[index].end)
    return start, end
