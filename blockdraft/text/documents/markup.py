"""What the tags of HTML and XML mean to a translator: which end a sentence, and which hold text to keep."""

import html
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from blockdraft.text.documents.segment import Mark
from blockdraft.text.documents.tags import Dialect, Tag, find_tags
from blockdraft.text.sentences import has_words

CDATA = ("<![CDATA[", "]]>")

_ENTITY = re.compile(r"&(?:\w{2,32}|#\d{1,7}|#[xX][\da-fA-F]{1,6});")
# These are HTML's elements. One that is neither a block nor inline is treated as XML's are.
_BLOCK = frozenset(
    """address article aside blockquote body caption dd details div dl dt fieldset figcaption figure footer
    form h1 h2 h3 h4 h5 h6 head header hr html legend li main nav ol option p pre script section select style
    summary table tbody td textarea tfoot th thead title tr ul""".split()  # noqa: SIM905
)
_INLINE = frozenset(
    """a abbr b bdi bdo big cite code data del dfn em font i img input ins kbd mark q s samp small span strike
    strong sub sup time tt u var wbr""".split()  # noqa: SIM905
)
_VOID = frozenset("area base br col embed hr img input link meta source track wbr".split())  # noqa: SIM905


@dataclass(frozen=True)
class Markup:
    """The rules for a dialect. The other fields adjust them, as DeepL's fields of the same names do."""

    dialect: Dialect = "text"
    outline_detection: bool = True  # whether XML's tags end a sentence when they stand outside running text
    ignore_tags: frozenset[str] = frozenset()
    splitting_tags: frozenset[str] = frozenset()
    non_splitting_tags: frozenset[str] = frozenset()

    def __call__(self, text: str) -> list[Mark]:
        marks = list(self._marks(text))
        marks = [
            mark._replace(splits=True) if not is_running and self._follows_outline(mark.name) else mark
            for mark, is_running in zip(marks, _in_running_text(text, marks), strict=True)
        ]
        return sorted([*marks, *self._entities(text, marks)])

    def _entities(self, text: str, tags: list[Mark]) -> Iterator[Mark]:
        """Yield the entities between tags. Where output is not escaped, only those within words are read."""
        start, is_escaped = 0, self.dialect != "text"
        for tag in [*tags, Mark(len(text), len(text))]:
            for entity in _ENTITY.finditer(text, start, tag.start):
                character = html.unescape(entity[0])
                is_apostrophe = character in "'\u2019" and text[entity.end() : entity.end() + 1].isalpha()
                is_known = 0 < len(character) <= 2 and character != "\ufffd"
                if is_known and (is_escaped or character.isalpha() or is_apostrophe):
                    yield Mark(*entity.span(), reads_as=" " if character in "\r\n" else character)
            if self.dialect != "text" and text.startswith(CDATA, tag.start):
                is_escaped = text.startswith(CDATA[1], tag.start)
            start = tag.end

    def _marks(self, text: str) -> Iterator[Mark]:
        """Yield a mark for each tag, but only one for an element that is kept with all that it holds."""
        tags = find_tags(text, self.dialect)
        if self.dialect == "text":  # Prose also puts a title or a remark between angle brackets.
            tags = [
                tag for tag in tags if len(tag.attributes) < 2 or any(value for _, value in tag.attributes)
            ]
        if self.dialect != "xml":
            tags = [tag._replace(name=tag.name.lower()) for tag in tags]
        element_ends, end = _element_ends(tags), 0
        for tag in tags:
            if tag.start < end:
                continue
            end, depth, is_closed = tag.end, tag.depth, tag.start in element_ends
            if depth > 0 and tag.name in _VOID and not is_closed:
                depth = 0
            # In prose, a tag that is never closed is only being mentioned.
            if depth > 0 and self._keeps(tag) and (is_closed or self.dialect != "text"):
                end, depth = element_ends.get(tag.start, len(text)), 0
            # A kept or empty element stands for a word, unless it touches the end of a sentence.
            is_element = bool(tag.name) and not depth and (is_closed or tag.name not in _VOID)
            is_word = is_element and not text.endswith((".", "!", "?", "。"), 0, tag.start)
            splits = text.startswith(CDATA, tag.start) or self._always_splits(tag.name)
            yield Mark(tag.start, end, depth, tag.name, is_word, splits)

    def _keeps(self, tag: Tag) -> bool:
        if tag.name in self.ignore_tags or tag.name == "code":
            return True
        given = {name: (value or "").lower().split() for name, value in tag.attributes}
        is_refused = given.get("translate") == ["no"] or "notranslate" in given.get("class", ())
        return self.dialect != "xml" and (is_refused or tag.name in ("script", "style", "pre"))

    def _always_splits(self, name: str) -> bool:
        if name in self.splitting_tags or name in self.non_splitting_tags or self.dialect == "xml":
            return name in self.splitting_tags
        return name in _BLOCK or (name == "br" and self.dialect == "html")

    def _follows_outline(self, name: str) -> bool:
        if name in self.non_splitting_tags or self.dialect == "text":
            return False
        return self.outline_detection if self.dialect == "xml" else name not in _INLINE


def _element_ends(tags: list[Tag]) -> dict[int, int]:
    """Map the start of each element that is closed to its end."""
    opened, ends = defaultdict[str, list[int]](list), {}
    for tag in tags:
        if tag.depth > 0:
            opened[tag.name].append(tag.start)
        elif tag.depth < 0 and opened[tag.name]:
            ends[opened[tag.name].pop()] = tag.end
    return ends


def _in_running_text(text: str, marks: list[Mark]) -> list[bool]:
    """Tell for each mark whether an element around it, within its block, holds words of its own."""
    parents, opened, with_words = list[int](), [-1], set[int]()  # An element is the index of its start tag.
    for index, mark in enumerate(marks):
        if has_words(text[marks[index - 1].end if index else 0 : mark.start]):
            with_words.add(opened[-1])
        if mark.depth < 0 and len(opened) > 1:
            opened.pop()
        parents.append(opened[-1])
        if mark.depth > 0:
            opened.append(index)
    if marks and has_words(text[marks[-1].end :]):
        with_words.add(opened[-1])
    running: list[bool] = []
    for parent in parents:
        running.append(parent in with_words or (parent >= 0 and running[parent] and not marks[parent].splits))
    return running
