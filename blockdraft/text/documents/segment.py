"""A stretch of text for the model, with the spans that its translation must leave unchanged."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple


class Mark(NamedTuple):
    """The place of a protected span in a text."""

    start: int
    end: int
    depth: int = 0  # 1 for an opening tag, and -1 for a closing one
    name: str = ""  # of a tag
    is_word: bool = False  # whether it is a part of the sentence, as a placeholder is and an emoji is not
    splits: bool = False  # whether no sentence runs across it
    reads_as: str = ""  # what the model reads in its place: an entity's character, or a space for a line break
    must_stay: bool = False  # whether it is a line break that stays even if no word is left to follow it


@dataclass(frozen=True)
class Segment:
    text: str
    marks: Sequence[Mark] = ()  # in order, and never overlapping

    def part(self, start: int, end: int) -> "Segment":
        """Return the text between two offsets, neither of which may lie inside a mark."""
        first, last = (bisect_left(self.marks, at, key=attrgetter("start")) for at in (start, end))
        marks = [
            mark._replace(start=mark.start - start, end=mark.end - start) for mark in self.marks[first:last]
        ]
        return Segment(self.text[start:end], marks)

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
