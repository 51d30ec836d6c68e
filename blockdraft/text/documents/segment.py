"""A stretch of text for the model, with the spans that its translation must leave unchanged."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple, TypeVar


class Mark(NamedTuple):
    """The place of a protected span in a text, or of something that the model reads in another spelling."""

    start: int
    end: int
    depth: int = 0  # 1 for an opening tag, and -1 for a closing one
    name: str = ""  # of a tag
    is_word: bool = False  # whether it is a part of the sentence, as a placeholder is and an emoji is not
    splits: bool = False  # whether no sentence runs across it
    # The model reads this in its place: an entity's character, or a space for a line break.
    reads_as: str = ""
    must_stay: bool = False  # whether it is a line break that stays even if no word is left to follow it


class Spelling(NamedTuple):
    """How the document spells one character of a segment's text."""

    at: int
    source: str
    must_stay: bool = False


Placed = TypeVar("Placed", Mark, Spelling)


@dataclass(frozen=True)
class Segment:
    text: str  # This is what the model reads, so its entities are decoded.
    marks: Sequence[Mark] = ()  # These are the protected spans, in order and never overlapping.
    spellings: Sequence[Spelling] = ()
    escape: Callable[[str], str] = str  # It spells what the model writes in the document's format.

    @classmethod
    def read(cls, source: str, marks: Iterable[Mark]) -> "Segment":
        """Return a document's text as the model reads it, and move the other marks along."""
        parts, protected, spellings, end, shift = list[str](), list[Mark](), list[Spelling](), 0, 0
        for mark in marks:
            if not mark.reads_as:
                protected.append(mark._replace(start=mark.start + shift, end=mark.end + shift))
                continue
            parts += [source[end : mark.start], mark.reads_as]
            spellings.append(
                Spelling(at := mark.start + shift, source[mark.start : mark.end], mark.must_stay)
            )
            spellings += (Spelling(at + more, "") for more in range(1, len(mark.reads_as)))
            end, shift = mark.end, shift + len(mark.reads_as) - (mark.end - mark.start)
        return cls("".join(parts) + source[end:], protected, spellings)

    def source(self, start: int = 0, end: int | None = None) -> str:
        """Return the text between two offsets as the document spells it."""
        parts, end = list[str](), len(self.text) if end is None else end
        for spelling in _between(self.spellings, start, end):
            parts += [self.text[start : spelling.at], spelling.source]
            start = spelling.at + 1
        return "".join(parts) + self.text[start:end]

    def structure(self) -> str:
        """Return what the document cannot do without: tags whose partners are outside, and lasting breaks."""
        pairs = self.partners()
        tags = [
            (mark.start, mark.end) for at, mark in enumerate(self.marks) if mark.depth and at not in pairs
        ]
        breaks = [(each.at, each.at + 1) for each in self.spellings if each.must_stay]
        return "".join(self.source(*ends) for ends in sorted(tags + breaks))

    def respelt(self, sources: dict[Mark, str]) -> "Segment":
        """Return the segment with other texts in the document for some of its spans."""
        spellings = {each.at: each for each in self.spellings}
        for mark, source in sources.items():
            spellings |= {at: Spelling(at, source * (at == mark.start)) for at in range(mark.start, mark.end)}
        return replace(self, spellings=sorted(spellings.values()))

    def with_marks(self, added: Iterable[Mark]) -> "Segment":
        """Add protected spans. Of two that overlap, the one that starts first is kept."""
        marks: list[Mark] = []
        for mark in sorted([*self.marks, *added]):
            if not marks or marks[-1].end <= mark.start:
                marks.append(mark)
        return replace(self, marks=marks)

    def part(self, start: int, end: int) -> "Segment":
        """Return the text between two offsets, neither of which may lie inside a mark."""
        marks = [
            mark._replace(start=mark.start - start, end=mark.end - start)
            for mark in _between(self.marks, start, end)
        ]
        spellings = [each._replace(at=each.at - start) for each in _between(self.spellings, start, end)]
        return Segment(self.text[start:end], marks, spellings, self.escape)

    def cut(self, offsets: Iterable[int]) -> Iterator["Segment"]:
        """Yield the parts between the offsets. They join to the text, and none is empty."""
        return (self.part(*ends) for ends in pairwise(sorted({0, *offsets, len(self.text)})))

    def blanked(self, word: str = " ", other: str = " ") -> str:
        """Return the text with each mark filled by one character, so that offsets stay the same."""
        parts, end = [], 0
        for mark in self.marks:
            parts += [
                self.text[end : mark.start],
                (word if mark.is_word else other) * (mark.end - mark.start),
            ]
            end = mark.end
        return "".join(parts) + self.text[end:]

    def partners(self) -> dict[int, int]:
        """Map the index of each tag of a pair to the index of the other."""
        pairs: dict[int, int] = {}
        opened: list[int] = []
        for index, mark in enumerate(self.marks):
            if mark.depth > 0:
                opened.append(index)
            elif mark.depth < 0 and opened and self.marks[opened[-1]].name == mark.name:
                pairs[index] = opened.pop()
                pairs[pairs[index]] = index
            elif mark.depth < 0:  # Nothing may move across a tag that is out of place.
                opened.clear()
        return pairs


def _between(items: Sequence[Placed], start: int, end: int) -> Sequence[Placed]:
    return items[bisect_left(items, start, key=itemgetter(0)) : bisect_left(items, end, key=itemgetter(0))]
