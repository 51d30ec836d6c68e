"""SRT and WebVTT, in which a sentence may run over lines and cues.

Libraries for subtitles rewrite a file and give no offsets, so the few rules of both formats are stated here.
"""

import html
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import regex

from blockdraft.text.documents import Mark, Reader, escape_markup
from blockdraft.text.sentences import has_words
from blockdraft.text.wrapping import STOP, ends_in_stop, is_unfinished, opens_sentence

_MAX_PAUSE_SECONDS = 2.0  # After a longer pause, only a small letter continues a sentence.
_MAX_SENTENCE = 400  # Captions without any stop are cut at a cue, before they reach this many characters.

_LINE = regex.compile(r"([^\r\n]*)(?:\r\n?|\n|\Z)")
_TIME = r"\s*+(\d{1,4}(?::\d{1,2}){1,2})(?:[,.:](\d{1,6}))?\s*+"
_TIMING = regex.compile(rf"{_TIME}[-\u2013\u2014 ]{{1,4}}>{_TIME}")
_TAG = regex.compile(r"<(/?)([A-Za-z]\w*+)[^<>]*+>|<\d[\d:.]*+>|\{(?:\\|[A-Za-z]:)[^{}]*+\}")
_ENTITY = regex.compile(r"&#?\w{1,32};")
_SYNTAX = regex.compile(rf"{_TAG.pattern}|{_ENTITY.pattern}")
_DIRECTIONS = r"[\u200e\u200f\u202a-\u202e]|&lrm;|&rlm;"
# These stand around the words of a line. All but the tags of style start a new utterance.
_TURN = regex.compile(r"[-\u2013\u2014](?!\d)|>>+|(?:&gt;){2,}|[♪♫]|<v[ .][^<>]*+>")
_EDGE = regex.compile(rf"(?:\s|{_TURN.pattern}|{_TAG.pattern}|{_DIRECTIONS})*+")
_TRAILING = regex.compile(rf"(?:[\s♪♫]|{_TAG.pattern}|{_DIRECTIONS})++")
_LABEL = regex.compile(r"[\[(]|[A-Z][A-Z\d .'-]{1,30}:")  # a sound, or who speaks
_TITLE = regex.compile(r"\b(?:Mr|Mrs|Ms|Dr|Prof|St)\.\Z", regex.IGNORECASE)
_DOTS = ("...", "…")


class _Line(NamedTuple):
    start: int  # The range leaves out the dashes and tags around the words.
    end: int
    words: str
    starts_turn: bool
    pause: float | None  # For a cue's first line, this is the seconds since the cue before.


def has_cues(text: str) -> bool:
    return any(_TIMING.match(line[1]) for line in _LINE.finditer(text))


def find_subtitles(text: str, *, is_webvtt: bool) -> list[Mark]:
    lines, marks = list(_spoken_lines(text, is_webvtt=is_webvtt)), list[Mark]()
    length = end = 0  # `length` counts the characters of the sentence so far.
    for previous, line in zip([None, *lines], lines, strict=False):
        fits = line.pause is None or length + len(line.words) < _MAX_SENTENCE
        if previous and fits and _continues(previous, line):
            marks.append(_joint(text, previous, line))
        else:
            marks.append(Mark(end, line.start, splits=True))
            length = 0
        marks += _inline_marks(text, line)
        length, end = length + len(STOP.split(line.words)[-1]), line.end
    return [mark for mark in [*marks, Mark(end, len(text), splits=True)] if mark.start < mark.end]


def _escape_srt(words: str) -> str:
    """SRT has no escapes, so what would start a tag or a timing becomes a character that looks alike."""
    words = regex.sub(r"<(?=[/\w]|\Z)(?!\d+(?![\d:.]*>))", "\u2039", _as_cue_text(words))
    return regex.sub(r"(?<=[-\u2013\u2014])( *)>", "\\1\u203a", words)


def _escape_webvtt(words: str) -> str:
    return escape_markup(_as_cue_text(words))


def _as_cue_text(words: str) -> str:
    """Neither format can escape a line break, or a style in braces."""
    return regex.sub(r"\{(?=\\|[A-Za-z]:)", "(", regex.sub(r"[\r\n]+", " ", words))


SRT = Reader(partial(find_subtitles, is_webvtt=False), "join", _escape_srt)
WEBVTT = Reader(partial(find_subtitles, is_webvtt=True), "join", _escape_webvtt)


def _spoken_lines(text: str, *, is_webvtt: bool) -> Iterator[_Line]:
    """A blank line ends a WebVTT cue. In SRT, as players read it, only the next cue does."""
    lines = [(line, _TIMING.match(line[1])) for line in _LINE.finditer(text)]
    is_in_cue, ended = False, 0.0
    pause: float | None = None
    for (line, timing), (_, next_timing) in pairwise([*lines, lines[-1]]):
        if timing:
            is_in_cue, pause = True, _seconds(*timing.group(1, 2)) - ended
            ended = _seconds(*timing.group(3, 4))
        elif (is_webvtt and not line[1]) or (next_timing and line[1].strip("\ufeff \t").isdecimal()):
            is_in_cue = False
        elif is_in_cue and "-->" not in line[1] and (spoken := _spoken(text, *line.span(1), pause)):
            yield spoken
            pause = None


def _seconds(time: str, fraction: str | None) -> float:
    whole = sum(int(part) * 60**place for place, part in enumerate(reversed(time.split(":"))))
    return whole + float(f"0.{fraction or 0}")


def _spoken(text: str, start: int, end: int, pause: float | None) -> _Line | None:
    edge = _EDGE.match(text, start, end)
    assert edge is not None
    first = edge.end()
    last = next((found.start() for found in _TRAILING.finditer(text, first, end) if found.end() == end), end)
    # A tag whose partner is among the words moves with them.
    inner = {(tag[2], tag[1]) for tag in _TAG.finditer(text, first, last) if tag[2] not in (None, "v")}
    first = next((tag.start() for tag in _TAG.finditer(text, start, first) if (tag[2], "/") in inner), first)
    last = max([last, *(tag.end() for tag in _TAG.finditer(text, last, end) if (tag[2], "") in inner)])
    words = html.unescape(_TAG.sub("", text[first:last])).strip()
    starts_turn = bool(_TURN.search(edge[0]) or _LABEL.match(words))
    return _Line(first, last, words, starts_turn, pause) if has_words(words) else None


def _continues(previous: _Line, line: _Line) -> bool:
    if line.starts_turn or previous.words.endswith(("]", ")")):
        return False
    first = line.words.lstrip(".…\"'“„« ")
    if previous.words.endswith(_DOTS):
        return first[0].islower()
    if ends_in_stop(previous.words):
        return _TITLE.search(previous.words) is not None
    if first[0].islower():
        return True
    if (line.pause or 0) > _MAX_PAUSE_SECONDS:
        return False
    word = regex.split(r"\W", first, maxsplit=1)[0]
    return (
        previous.words.endswith(",")
        or is_unfinished(previous.words)
        or word == "I"
        or not opens_sentence(word)
    )


def _joint(text: str, previous: _Line, line: _Line) -> Mark:
    """Return the mark between two lines of a sentence. Dots that only say that it goes on belong to it."""
    before, after = text[previous.start : previous.end], text[line.start : line.end]
    start, end = previous.end, line.start
    if previous.words.endswith(_DOTS) or line.words.startswith(_DOTS):
        start -= len(before) - len(before.rstrip(".…"))
        end += len(after) - len(after.lstrip(".… "))
    return Mark(start, end, reads_as=" ", must_stay=bool(text[previous.end : line.start].strip()))


def _inline_marks(text: str, line: _Line) -> Iterator[Mark]:
    for found in _SYNTAX.finditer(text, line.start, line.end):
        if found[0].startswith("&"):
            if len(character := html.unescape(found[0])) == 1:
                yield Mark(*found.span(), reads_as=character)
        elif found[2] in (None, "v"):
            yield Mark(*found.span(), name=found[2] or "cue", splits=found[2] == "v")
        else:
            yield Mark(*found.span(), depth=-1 if found[1] else 1, name=found[2].lower())
