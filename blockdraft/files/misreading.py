"""Warnings for a file that is read as plain text and seems to be something else. They change no input."""

import logging
import re
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise

from blockdraft.files.input_file import InputFile
from blockdraft.files.lines import Line
from blockdraft.text.wrapping import STOP, columns, ends_in_stop, is_unfinished, needed_columns

logger = logging.getLogger(__name__)

# Endings that are also languages' codes, such as .ts, .arb and .pl, are left to the content.
_SUFFIXES = {
    "JSON": ".json .json5 .jsonc .ipynb .xcstrings",
    "a gettext catalogue": ".po .pot",
    "subtitles": ".srt .vtt .ass .ssa .sbv .sub .ttml .dfxp",
    "Markdown": ".md .markdown .mdx .rmd .qmd",
    "HTML or XML": ".html .htm .xhtml .xml .xliff .xlf .sdlxliff .tmx .resx .resw .svg .dita .sgm .plist",
    "YAML": ".yaml .yml",
    "keys and values": ".properties .strings .stringsdict .ini .toml .ftl",
    "LaTeX": ".tex .latex",
    "marked-up text": ".rst .adoc .asciidoc",
}
# `\A` is the first line with any text. What a sentence could start with too counts only there.
_CONTENTS = {
    "JSON": r'\A(?:[\[{]$|\[?\s*\{\s*"[^"]*"\s*:|\["[^"]*"\s*(?:,\s*"|\]$))',
    "a gettext catalogue": r'^msg(?:id|str) "',
    "subtitles": r"\AWEBVTT|^[\d:]+[,.]\d{3} --> ",
    "Markdown": r"\A(?:#{1,6} [^\W\d].*\n(?!#|[\w.-]+\s*[:=]))|^```|^#{2,6} \w|^\|? ?:?-{3,}:? ?\|",
    "HTML or XML": r"(?i)\A<(?:\?xml|!doctype|!--|(?:html|head|body|div|p|h\d|ul|table|resources|xliff)[ >])",
    "YAML": r"\A(?:%YAML|---\n[\w-]+:|[a-z][\w-]*:\n +[\w-]+:)",
    "keys and values": r'^"[^"]*" ?= ?".*";$|^[a-z][\w-]*(?:\.[a-z][\w-]*)+ ?=|\A\[[\w.]+\]\n[\w.-]+ ?=',
    "LaTeX": r"^\\(?:documentclass|usepackage|begin\{|section\{)",
}
_SNIFFED_LINES = 60
_SNIFFED_CHARACTERS = 250  # Only this much of each line is looked at.
_WRAPPED_COLUMNS = range(20, 161)
_MIN_FILL = 0.7  # With the next word, a wrapped line fills this share of the width.
_MIN_WRAPPED_SHARE = 1 / 3  # The other breaks follow a stop or come before a capital.
_MAX_LINES_A_SENTENCE = 10  # lists of titles, names or queries have hardly a stop


def with_warnings(lines: Iterator[Line], source: InputFile) -> Iterator[Line]:
    """Return the lines, and warn at most once. They are watched as they pass, so a pipe never waits."""
    if kind := next((kind for kind, names in _SUFFIXES.items() if source.suffix in names.split()), None):
        _warn_of_structure(source, kind)
        return lines
    return _watched(lines, source)


def _watched(lines: Iterator[Line], source: InputFile) -> Iterator[Line]:
    seen: list[str] = []
    kind = None
    for line in islice(lines, _SNIFFED_LINES):
        seen.append(line.text[:_SNIFFED_CHARACTERS].rstrip())
        if kind is None and (kind := _structure(seen)):
            _warn_of_structure(source, kind)
        yield line
    if kind is None and source.unit is None and _is_hard_wrapped(seen):
        logger.warning(
            "%s looks hard-wrapped, and each line is being read as an input of its own. "
            "Use --unit paragraph or --unit file; --unit line silences this warning.",
            source,
        )
    yield from lines


def _structure(lines: Iterable[str]) -> str | None:
    start = "\n".join(filter(None, lines)).lstrip()
    return next((kind for kind, sign in _CONTENTS.items() if re.search(sign, start, re.MULTILINE)), None)


def _warn_of_structure(source: InputFile, kind: str) -> None:
    logger.warning(
        "%s looks like %s but is being read as plain %s, so its keys, code and markup go to the model too. "
        "Put the text in JSON Lines or CSV and name its --field, or keep tags and placeholders with "
        "--protect; --format text silences this warning.",
        source,
        kind,
        "lines" if source.is_by_line else "text",
    )


def _is_hard_wrapped(lines: list[str]) -> bool:
    widths = sorted(map(columns, filter(None, lines)))
    width = widths[len(widths) * 9 // 10] if widths else 0  # a long URL may stick out
    breaks = [(line, following.lstrip()) for line, following in pairwise(lines) if line and following]
    wrapped = sum(_is_wrapped(line, following, width) for line, following in breaks)
    stops = sum(STOP.search(line) is not None for line in lines)
    return (
        width in _WRAPPED_COLUMNS
        and wrapped >= max(1, _MIN_WRAPPED_SHARE * len(breaks))
        and _MAX_LINES_A_SENTENCE * stops >= len(widths)
    )


def _is_wrapped(line: str, following: str, width: int) -> bool:
    if ends_in_stop(line):
        return False
    is_full = needed_columns(line, following) >= _MIN_FILL * width
    return is_unfinished(line) or (is_full and following[0].isalpha() and not following[0].isupper())
