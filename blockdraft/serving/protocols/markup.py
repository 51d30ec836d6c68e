"""XML and HTML, read as DeepL reads them: which tags end a sentence, and which hold text to keep."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from blockdraft.text.sentences import has_words

# Nothing in it backtracks, and no attempt runs past the next `<`.
_MARKUP = re.compile(
    r"""<(?P<closes>/?)(?P<name>[^\W\d][\w:.-]*+)(?:[^<>"']++|"[^<"]*+"|'[^<']*+')*+>"""
    r"|<!--.*?(?:-->|\Z)|<!\[CDATA\[|\]\]>|<[!?][^<>]*+>",
    re.DOTALL,
)
_NO_TRANSLATION = re.compile(r"""\stranslate=["']?no\b|[\s"'=]notranslate[\s"'>]""", re.IGNORECASE)
_HTML_INLINE = frozenset(
    """a abbr b bdi bdo big cite code data del dfn em font i img input ins kbd mark q s samp small span strike
    strong sub sup time tt u var wbr""".split()  # noqa: SIM905
)
_HTML_VOID = frozenset("area base br col embed hr img input link meta source track wbr".split())  # noqa: SIM905
_HTML_CODE = ("script", "style")


class Token(NamedTuple):
    text: str
    kind: Literal["text", "tag", "kept", "break"]  # a tag or a kept element stays inside its sentence


class _Piece(NamedTuple):
    text: str
    name: str | None = None  # None for text, and empty for a comment or the like
    step: int = 0  # 1 where an element opens, and -1 where one closes
    is_kept: bool = False


@dataclass(frozen=True)
class Markup:
    is_html: bool
    detects_outline: bool = True
    ignored: frozenset[str] = frozenset()
    splitting: frozenset[str] = frozenset()
    non_splitting: frozenset[str] = frozenset()

    def tokens(self, text: str) -> Iterator[Token]:
        """They join to `text`."""
        pieces = list(self._with_kept_joined(self._pieces(text)))
        for piece, is_in_prose in zip(pieces, _in_prose(pieces), strict=True):
            if piece.name is None:
                yield Token(piece.text, "text")
            elif self._splits(piece, is_in_prose):
                yield Token(piece.text, "break")
            else:
                yield Token(piece.text, "kept" if piece.is_kept else "tag")

    def _splits(self, piece: _Piece, is_in_prose: bool) -> bool:
        if piece.name in self.splitting or piece.name in self.non_splitting:
            return piece.name in self.splitting
        if not piece.name:
            return not (is_in_prose and piece.text.startswith("<!--"))
        return piece.name not in _HTML_INLINE if self.is_html else self.detects_outline and not is_in_prose

    def _pieces(self, text: str) -> Iterator[_Piece]:
        end = 0
        for found in _MARKUP.finditer(text):
            yield _Piece(text[end : found.start()])
            tag, name, end = found[0], found["name"] or "", found.end()
            name = name.lower() if self.is_html else name
            is_empty = not name or tag.endswith("/>") or (self.is_html and name in _HTML_VOID)
            is_kept = not name or name in self.ignored
            if self.is_html and (name in _HTML_CODE or _NO_TRANSLATION.search(tag)):
                is_kept = True
            yield _Piece(tag, name, 0 if is_empty else -1 if found["closes"] else 1, is_kept)
        yield _Piece(text[end:])

    def _with_kept_joined(self, pieces: Iterator[_Piece]) -> Iterator[_Piece]:
        """An element that is kept becomes one piece, with all that it holds."""
        for piece in pieces:
            held, depth = [piece.text], piece.step if piece.is_kept else 0
            while depth > 0 and (inner := next(pieces, None)):
                held.append(inner.text)
                depth += inner.step * (inner.name == piece.name)
            yield piece._replace(text="".join(held), step=0) if piece.is_kept else piece


def _in_prose(pieces: list[_Piece]) -> list[bool]:
    """For each piece, whether an element around it, or the top level, holds words of its own."""
    parents, open_elements, with_words = list[int](), [-1], set[int]()  # each known by its opening piece
    for index, piece in enumerate(pieces):
        if piece.step < 0 and len(open_elements) > 1:
            open_elements.pop()
        parents.append(open_elements[-1])
        if piece.step > 0:
            open_elements.append(index)
        elif piece.name is None and has_words(piece.text):
            with_words.add(open_elements[-1])
    in_prose: list[bool] = []
    for parent in parents:
        in_prose.append(parent in with_words or (parent >= 0 and in_prose[parent]))
    return in_prose
