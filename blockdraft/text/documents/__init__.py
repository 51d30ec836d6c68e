"""A document is a skeleton, which passes through unchanged, and segments, which the model reads."""

import html
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import regex

from blockdraft.text.documents.markup import CDATA, Markup
from blockdraft.text.documents.segment import Mark, Segment
from blockdraft.text.documents.spans import CHOICE, ONE, with_branches, with_spans
from blockdraft.text.sentences import has_words, is_sentence
from blockdraft.text.wrapping import LINKS

__all__ = [
    "CHOICE",
    "HTML",
    "ONE",
    "Mark",
    "Markup",
    "Reader",
    "Segment",
    "Splitter",
    "escape_markup",
    "find_marks",
    "read_choice",
    "read_document",
]

# A splitter returns sentences and what is between them, which join to the text.
Splitter = Callable[[str], list[str]]

_LINE_BREAK = regex.compile(r"[\r\n]+")
_SPACES = regex.compile(r"[ \t\r\n]+")
_SENTENCE_END = regex.compile(r"""\p{Sentence_Terminal}["'”»)]*\s*\Z""", regex.REVERSE)
_FACE = regex.compile(r"[😀-🙏🤐-🤯🥰-🥺👋-👏]|[:;]")
_WORD_BEFORE = regex.compile(r"(\w{1,20}) ?\Z", regex.REVERSE)
_WORD_AFTER = regex.compile(r" ?(\w{1,20})")
_NEED_A_NOUN = frozenset({"i", "we", "my", "your", "our"})
_PROSE = Markup()

escape_markup = partial(html.escape, quote=False)


@dataclass(frozen=True)
class Reader:
    """How a format is read, and how the model's words are written in it."""

    markup: Callable[[str], list[Mark]] | None = None  # It finds the format's syntax. Prose has none.
    line_breaks: Literal["guess", "split", "join"] = "guess"  # This says whether one ends a sentence.
    escape: Callable[[str], str] = str


HTML = Reader(Markup("html"), "join", escape_markup)


def read_document(
    text: str, *, protect: bool, split: Splitter | None, reader: Reader | None = None
) -> Iterator[str | Segment]:
    """Yield the skeleton's strings and the segments, in order. Together, their sources spell `text`."""
    reader = reader or Reader()
    marks = reader.markup(text) if reader.markup else _PROSE(text) if protect else []
    whole = Segment.read(text, _with_wraps(text, marks) if reader.line_breaks == "join" else marks)
    cuts = [at for mark in whole.marks if mark.splits for at in (mark.start, mark.end)]
    if reader.line_breaks == "split":
        cuts += (found.end() for found in _LINE_BREAK.finditer(whole.blanked()))
    escape = reader.escape
    for block in whole.cut(cuts):
        if block.text in CDATA:
            escape = str if block.text == CDATA[0] else reader.escape
        yield from _read_block(replace(block, escape=escape), protect=protect, split=split)


def _read_block(block: Segment, *, protect: bool, split: Splitter | None) -> Iterator[str | Segment]:
    """Read a part of a document in which the format ends no sentence."""
    block = with_spans(block) if protect else block
    for run in block.cut(_cuts_at_signs(block)):
        for piece in _sentences(run, split) if split and has_words(run.blanked()) else [run]:
            start, end = _core(piece)
            if end:
                parts = piece.source(0, start), piece.part(start, end), piece.source(end)
                yield from (part for part in parts if part)
                continue
            choices = [at for mark in piece.marks if mark.name == CHOICE for at in (mark.start, mark.end)]
            for part in piece.cut(choices):
                is_choice = part.marks and part.marks[0].name == CHOICE
                yield from read_choice(part, split) if is_choice else [part.source()]


def read_choice(choice: Segment, split: Splitter | None) -> Iterator[str | Segment]:
    """Read an ICU plural or select, each branch of which is a text of its own."""
    branches = with_branches(choice)
    for part in branches.cut(at for mark in branches.marks if mark.splits for at in (mark.start, mark.end)):
        tags = (mark for mark in _PROSE(part.blanked()) if not mark.reads_as)
        yield from _read_block(part.with_marks(tags), protect=True, split=split)


def find_marks(text: str) -> list[Mark]:
    """Return every span that would be protected in plain text."""
    return list(with_spans(Segment(text, [mark for mark in _PROSE(text) if not mark.reads_as])).marks)


def _with_wraps(text: str, marks: list[Mark]) -> list[Mark]:
    """Add a mark for each line break outside the others."""
    spaces = _SPACES.finditer(Segment(text, marks).blanked("X", "X"))
    return sorted(
        [*marks, *(Mark(*each.span(), reads_as=" ") for each in spaces if _LINE_BREAK.search(each[0]))]
    )


def _cuts_at_signs(block: Segment) -> Iterator[int]:
    """Cut around a block of code, and around an emoji or a lone tag that stands between two sentences."""
    before = 0
    for mark in block.marks:
        is_sign = not (mark.is_word or mark.depth)
        if mark.splits or (
            is_sign and (_SENTENCE_END.search(block.text, before, mark.start) or _is_stop(block.text, mark))
        ):
            yield from (mark.start, mark.end)
        before = mark.end


def _is_stop(text: str, sign: Mark) -> bool:
    """Writers put an emoji in place of a stop, and a model would drop the words on one side of it.

    It is inside a sentence in "I ❤️ Paris", and, unless it is a face, in "pizza 🍕 for two".
    """
    before = _WORD_BEFORE.search(text, max(sign.start - 21, 0), sign.start)
    after, word = _WORD_AFTER.match(text, sign.end), before[1].lower() if before else ""
    if sign.name or text[sign.start] in "<]" or word in _NEED_A_NOUN or word in LINKS:
        return False
    if text[sign.start] == "\\":  # A written line break may only wrap a sentence.
        return bool(after and after[1][0].isupper())
    return bool(_FACE.match(text, sign.start)) or not (after and after[1] in LINKS)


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
