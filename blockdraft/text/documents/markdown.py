"""Markdown as GitHub reads it. pyromark parses it, and says where in the source each element lies.

A block is the content of a paragraph, heading, item or cell, or a stretch of HTML. The rest is skeleton.
"""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import pyromark

from blockdraft.text.documents import Mark, Markup, Reader, Segment

_EXTENSIONS = (
    pyromark.Options.ENABLE_TABLES
    | pyromark.Options.ENABLE_FOOTNOTES
    | pyromark.Options.ENABLE_STRIKETHROUGH
    | pyromark.Options.ENABLE_TASKLISTS
    | pyromark.Options.ENABLE_MATH
    | pyromark.Options.ENABLE_GFM
    | pyromark.Options.ENABLE_WIKILINKS
)
_PAIRS = ("Emphasis", "Strong", "Strikethrough", "Link")
_WORDS = ("Code", "InlineMath", "Image", "Address")  # An address is a link whose text is its target too.
_BREAKS = ("HardBreak", "DisplayMath")
_INLINE = {*_PAIRS, *_WORDS, *_BREAKS, "Text", "SoftBreak", "InlineHtml", "FootnoteReference", "HtmlBlock"}
_UNOPENED = (*_WORDS, "CodeBlock", "HtmlBlock")  # What these hold is not read as Markdown.
_HTML = Markup("html")

# The parser's own rule for front matter would also take any later text between two rules.
_FRONT_MATTER = re.compile(
    r"---[ \t]*\r?\n(?![ \t]*\r?\n).*?\n(?:---|\.\.\.)(?!\S)|\+\+\+\s.*?\n\+\+\+", re.S
)
# Site generators give a meaning to containers, admonitions, definitions and a heading's attributes.
_DIRECTIVE = re.compile(r"^[ \t]*(?::::.*|(?:!!!|\?\?\?\+?) \w.*|\[TOC\]|: )|\{ ?[#.:][^{}\n]*\}$", re.M)
_SYNTAX = re.compile(
    r"""[\\`|] | (?<![ ])\* | \*(?![ ]) | (?<![^\W_])_ | _(?![^\W_]) | ~(?=[^~]*~) | \[ | \]
    | \A[ ]*+(?: \#(?=\#*+(?:[ ]|\Z)) | > | [-+*=](?=[-=]*+(?:[ ]|\Z)) ) | \A\d{1,9}[.)](?=[ ]|\Z)
    | (?<=[ ])\#(?=\#*+\Z)""",
    re.VERBOSE,
)
_PLAIN_BRACKETS = re.compile(r"(?<=[^!\]])\\\[([^\[\]^\\]*+)\\\](?=[^(\[\\])")
_MARKUP_START = re.compile(r"<(?![ \d=])|&(?=#?\w+;)")
_ESCAPED = re.compile(r"\\([^\w\s]|_)")


class _Piece(NamedTuple):
    kind: str
    start: int
    end: int
    depth: int = 0
    text: str = ""  # what an entity or an escape stands for


def find_markdown(text: str) -> list[Mark]:
    marks, end = list[Mark](), 0
    for block in _blocks(text):
        start, source = block[0].start, text[block[0].start : block[-1].end]
        pieces = [piece._replace(start=piece.start - start, end=piece.end - start) for piece in block]
        own = _html_marks(source) if block[0].kind == "HtmlBlock" else _inline_marks(source, pieces)
        marks.append(Mark(end, start, splits=True))
        marks += (mark._replace(start=mark.start + start, end=mark.end + start) for mark in own)
        end = block[-1].end
    return [mark for mark in [*marks, Mark(end, len(text), splits=True)] if mark.start < mark.end]


def escape(words: str) -> str:
    """Escape whatever could be syntax, at the start of a line or inside one."""
    words = _SYNTAX.sub(lambda found: f"{found[0][:-1]}\\{found[0][-1]}", re.sub(r"[\r\n]+", " ", words))
    words = _PLAIN_BRACKETS.sub(r"[\1]", words)
    return _MARKUP_START.sub(lambda found: "&lt;" if found[0] == "<" else "&amp;", words)


MARKDOWN = Reader(find_markdown, "join", escape)


def with_source_structure(source: str, translation: str) -> tuple[str, list[int]]:
    """Put the source back for each block that parses differently once translated, and list their lines.

    Escaping cannot prevent all of that, since `_a_` is emphasis and `_a_b` is not.
    """
    blocks, translated = list(_blocks(source)), {block[0].start: block for block in _blocks(translation)}
    starts = [*(block[0].start for block in blocks), len(source)]
    parts, lines, at, line, counted = [source[: starts[0]]], list[int](), starts[0], 1, 0
    for block, (start, following) in zip(blocks, pairwise(starts), strict=True):
        original, skeleton = source[start : block[-1].end], source[block[-1].end : following]
        other = translated.get(at)
        if other and translation.startswith(skeleton, other[-1].end):
            end = other[-1].end
        else:
            other, end = None, max(translation.find(skeleton, at), at)
        written = translation[at:end]
        if other is None or _syntax(source, block) != _syntax(translation, other):
            line, counted = line + source.count("\n", counted, start), start
            written = original
            lines.append(line)
        elif block[0].kind == "HtmlBlock" and not _ESCAPED.search(original):
            written = _ESCAPED.sub(r"\1", written)  # A backslash escapes nothing in HTML.
        parts += [written, skeleton]
        at = end + len(skeleton)
    return "".join(parts), lines


def _syntax(text: str, block: list[_Piece]) -> Counter[str]:
    return Counter(
        piece.kind + text[piece.start : piece.end].strip() * (piece.kind != "HtmlBlock")
        for piece in block
        if piece.kind not in ("Text", "SoftBreak")
    )


def _inline_marks(source: str, pieces: list[_Piece]) -> list[Mark]:
    marks = [
        Mark(start, end, depth, kind, kind in _WORDS, kind in _BREAKS, " " if kind == "SoftBreak" else text)
        for kind, start, end, depth, text in pieces
        if kind != "InlineHtml" and (kind != "Text" or text)
    ]
    prose = Segment(source, marks).blanked("X", "X")
    tags = "".join(
        source[start:end] if kind == "InlineHtml" else prose[start:end].replace("<", "X").replace("&", "X")
        for kind, start, end, *_ in pieces
    )
    directives = (
        Mark(*found.span(), splits=True)
        for found in _DIRECTIVE.finditer(source.replace("\r", "\n"))
        if prose[found.start()] == found[0][0]
    )
    return list(Segment(source, marks).with_marks([*_HTML(tags), *directives]).marks)


def _html_marks(source: str) -> list[Mark]:
    """In a quotation, the start of each line could be taken for the end of a tag, so nothing is read."""
    return [Mark(0, len(source), splits=True)] if re.search(r"\n[ \t]*> ", source) else _HTML(source)


def _blocks(text: str) -> Iterator[list[_Piece]]:
    """Yield each block as pieces that leave no gap between them."""
    block: list[_Piece] = []
    for piece in _pieces(text):
        if block and (piece.kind not in _INLINE or "HtmlBlock" in (piece.kind, block[-1].kind)):
            yield block
            block = []
        if piece.kind not in _INLINE or (block and piece.end <= block[-1].end):
            continue
        if block and piece.depth >= 0 and (block[-1].depth > 0 or block[-1].kind.endswith("Break")):
            block[-1] = block[-1]._replace(end=piece.start)  # It takes in the prefix of the next line.
        block.append(piece._replace(start=block[-1].end) if block else piece)
    if block:
        yield block


def _pieces(text: str) -> Iterator[_Piece]:
    """Yield the parser's events. Those of a pair still lack what lies between them and their content."""
    nesting = read = 0  # `nesting` counts the elements that are open within an unopened one.
    for kind, depth, value, start, end in _events(text):
        if nesting:
            nesting += depth
        elif kind in _UNOPENED:
            nesting, read = depth, end
            yield _Piece(kind, start, end)
        elif kind != "Text":
            yield _Piece(kind, start, start + 1 if depth > 0 else end, depth)
        elif start < end:
            if start > read and text[start - 1] == "\\":
                yield _Piece(kind, start - 1, start + 1, text=value[0])
                start, value = start + 1, value[1:]
            is_entity = text.startswith("&", start) and value != text[start:end]
            yield _Piece(kind, start, read := end, text=value * is_entity)


def _events(text: str) -> Iterator[tuple[str, int, Any, int, int]]:
    """Yield each event's kind, depth and value, and its range in characters rather than bytes."""
    text = re.sub(r"\r(?!\n)", "\n", text)
    skipped = found.end() if (found := _FRONT_MATTER.match(text)) else 0
    body = text[skipped:]
    offsets = list(accumulate((byte & 0xC0 != 0x80 for byte in body.encode()), initial=skipped))
    for event, place in pyromark.events_with_range(body, options=_EXTENSIONS):
        (kind, value), depth, end = _tagged(event), 0, offsets[place["end"]]
        if kind in ("Start", "End"):
            depth, (kind, value) = 1 if kind == "Start" else -1, _tagged(value)
        if depth > 0 and kind in ("Link", "Image") and value["link_type"] not in ("Inline", "Reference"):
            kind = "Address"
            end += 2 * (value["link_type"] == "Collapsed" and text.startswith("[]", end))
        yield kind, depth, value, offsets[place["start"]], end


def _tagged(item: Any) -> tuple[str, Any]:
    return (item, None) if isinstance(item, str) else next(iter(item.items()))
