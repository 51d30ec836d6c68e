"""The tags, comments and declarations of HTML and XML, found by the standard library's parser.

The parser reads a disguised copy of the text, of the same length, so its offsets hold for the original. The
disguise spells XML's syntax in HTML's way, and hides the input on which Python 3.11's parser raises.
"""

from html.parser import HTMLParser
from typing import Literal, NamedTuple

import regex

Dialect = Literal["text", "html", "xml"]  # `text` is prose that may hold tags
Attributes = list[tuple[str, str | None]]

# No pattern scans past the next place where it could start, so the time is linear.
_CDATA = regex.compile(r"<!\[CDATA\[((?:(?!<!\[CDATA\[|\]\]>).)*+)\]\]>", regex.DOTALL)
_DECLARATION = regex.compile(
    r"<\?(?:(?!<\?|\?>).)*+\?> | <!\[[^<>]*+> | <!DOCTYPE[^<>\[]*+\[(?:(?!<!DOCTYPE|\]\s*+>).)*+\]\s*+>",
    regex.DOTALL | regex.VERBOSE,
)
_NAME = regex.compile(r"</?([^\W\d][\w:.-]*+|\d++(?=\s*+/?>))")  # i18next numbers its tags
# HTML allows `<` in an attribute. Elsewhere, a `<` is text unless a `>` comes before the next one.
_STRAY_IN_HTML = regex.compile(rf"(?!{_NAME.pattern}[\s/>]|<!--|<[!?][\w>])<")
_STRAY = regex.compile(rf"(?!(?:{_NAME.pattern}(?=[\s/>])|<[!?](?=[\w>]))[^<>]*+>|<!--)<")
# A name that starts with `z` is valid in HTML, and does not make the parser skip the element's content.
_INITIAL_IN_HTML = regex.compile(r"(?<=</?)(?!script|style)\w", regex.IGNORECASE)
_INITIAL = regex.compile(r"(?<=</?)\w")
_UNCLOSED = regex.compile(r"""["']|<(?=!--)""")


class Tag(NamedTuple):
    start: int
    end: int
    name: str  # as it is written; empty for a comment, a declaration or either end of a CDATA section
    depth: int  # 1 for a start tag, and -1 for an end tag
    attributes: Attributes


def find_tags(text: str, dialect: Dialect) -> list[Tag]:
    """Return the markup of any text, however malformed. Only in HTML do scripts and styles hide tags."""
    if "<" not in text:
        return []
    disguised = _CDATA.sub(r"<!cdata_>\1<!>", text)
    disguised = _DECLARATION.sub(lambda found: "<!".ljust(len(found[0]) - 1, "_") + ">", disguised)
    disguised = (_STRAY_IN_HTML if dialect == "html" else _STRAY).sub(" ", disguised)
    disguised = (_INITIAL_IN_HTML if dialect == "html" else _INITIAL).sub("z", disguised)
    disguised = disguised.replace("\n", " ").replace("&", "_")
    first = _Parser(text, disguised)  # It stops at a quote or a comment that is never closed.
    if dialect != "text" and text.startswith("<!--", first.position):
        return [*first.tags, Tag(first.position, len(text), "", 0, [])]
    # The parser's `close` would go on in quadratic time, so the rest is parsed once more without those.
    rest = " " * first.position + _UNCLOSED.sub(" ", disguised[first.position :])
    return first.tags + _Parser(text, rest).tags


class _Parser(HTMLParser):
    def __init__(self, text: str, disguised: str) -> None:
        super().__init__()
        self._events: list[tuple[int, int | None, Attributes]] = []  # the depth is None for text
        self.feed(disguised)
        ends = [*(start for start, _, _ in self._events), self.position][1:]
        self.tags = [
            Tag(start, end, name[1] if (name := _NAME.match(text, start)) else "", depth, attributes)
            for (start, depth, attributes), end in zip(self._events, ends, strict=True)
            if depth is not None
        ]

    @property
    def position(self) -> int:
        """Return the column, which is the offset since the disguised text is one line."""
        return self.getpos()[1]

    def handle_starttag(self, tag: str, attrs: Attributes) -> None:
        self._events.append((self.position, 1, attrs))

    def handle_startendtag(self, tag: str, attrs: Attributes) -> None:
        self._events.append((self.position, 0, attrs))

    def handle_endtag(self, tag: str) -> None:
        self._events.append((self.position, -1, []))

    def handle_data(self, data: str) -> None:
        self._events.append((self.position, None, []))

    def handle_comment(self, data: str) -> None:
        self._events.append((self.position, 0, []))

    def handle_decl(self, decl: str) -> None:
        self.handle_comment(decl)

    handle_pi = handle_comment
