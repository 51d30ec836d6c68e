"""A sentence with a stand-in for each protected span, and its translation with the spans put back."""

import html
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

from blockdraft.text.documents import ONE, Mark, Segment
from blockdraft.text.notices import Notice
from blockdraft.text.sentences import has_words
from blockdraft.text.streaming import Span, cut
from blockdraft.text.tokenizer import Tokenizer

# A model moves a bracketed phrase as a whole, and inflects the words around a number as for a count.
_BRACKETS = ("[]", "()")
_COUNT = re.compile(r"#|[\d.,]+|%[^%]*[difu]|\W*\{+\s*(n|\w*(?i:count|num)\w*)\s*\}+")
_UNNUMBERED = re.compile(r"%[^$(%]*[a-zA-Z@]|\{\}")
_SIGN = re.compile(r"[^\w\s]")
_MAX_NAME = 80
_FIRST_NUMBER = 71  # seldom a day, an hour or a count that is written as a word
_MISPLACED = Notice(
    "span",
    "The model did not keep every protected span in order, so some were placed by their position in the "
    "source. Check where they stand.",
)
_SWAPPED = Notice(
    "span", "Placeholders without a number or a name have changed places. Number them, as in %1$s or {0}."
)


@dataclass(frozen=True)
class _Slot:
    text: str  # the span, as the document spells it
    stand_in: str
    place: float  # in the source, from 0 to 1
    depth: int
    is_word: bool
    partner: int | None
    padded: tuple[bool, bool]  # whether a space that the source lacks was added before it, and after it


class _Edit(NamedTuple):
    start: int
    end: int
    slot: int | None  # None removes a stand-in that was written too often


class Masked:
    """A segment whose placeholders are `X1` and so on, or numbers, and whose pairs of tags are brackets."""

    def __init__(self, segment: Segment, tokenizer: Tokenizer, *, numbers: bool = False) -> None:
        self.segment = segment = _merged(segment)
        text, marks, pairs, plain = segment.text, segment.marks, segment.partners(), segment.blanked()
        brackets = [
            pair for pair in _BRACKETS if pairs and not ({*pair} & {*plain} or tokenizer.unknowns(pair))
        ]
        stand_ins = _bracketed(segment, pairs, brackets)
        if not numbers:
            stand_ins |= _unescaped(segment, {*plain, *"".join(_BRACKETS)}, tokenizer)
        numbers = numbers or bool(marks and tokenizer.unknowns("X"))
        taken = set(re.findall(r"\d+", plain))
        names = (f"X{number}" for number in count(1) if str(number) not in taken)
        counts = (str(number) for number in count(_FIRST_NUMBER, 3) if str(number) not in taken)
        self._slots: list[_Slot] = []
        parts, end = [], 0
        for index, mark in enumerate(marks):
            span, padded = text[mark.start : mark.end], (False, False)
            if (stand_in := stand_ins.get(index)) is None:
                stand_in = next(counts if numbers or _COUNT.fullmatch(span[:_MAX_NAME]) else names)
                if mark.name == ONE and not numbers and "1" not in taken:
                    stand_in = "1"
                before, after = text[mark.start - 1 : mark.start], text[mark.end : mark.end + 1]
                touches = index > 0 and end == mark.start and index - 1 not in stand_ins
                padded = touches or before.isalnum(), after.isalnum()
            parts += [text[end : mark.start], " " * padded[0], stand_in, " " * padded[1]]
            place, end = mark.start / max(len(text) - len(span), 1), mark.end
            source = segment.source(mark.start, mark.end)
            self._slots.append(
                _Slot(source, stand_in, place, mark.depth, mark.is_word, pairs.get(index), padded)
            )
        self.text = "".join(parts) + text[end:]
        self._indices = defaultdict[str, list[int]](list)
        for index, slot in enumerate(self._slots):
            self._indices[slot.stand_in].append(index)
        used = "".join(re.escape(each) for each in self._indices if not has_words(each))
        self._pattern = re.compile(r"X?\d+" + f"|[{used}]" * bool(used))

    @property
    def stand_ins(self) -> set[str]:
        return set(self._indices)

    def faults(self, output: str) -> int:
        """Count the stand-ins that are lost or repeated. If there are none, tags that cross count as one."""
        slots = [edit.slot for edit in self._found(output)]
        placed = [slot for slot in slots if slot is not None]
        return len(self._slots) + len(slots) - 2 * len(placed) or int(not self._nests(placed))

    def has_every_word(self, output: str) -> bool:
        """Tell whether an output has lost only tags and emoji, for which a place can be found."""
        placed = {edit.slot for edit in self._found(output)}
        return all(index in placed for index, slot in enumerate(self._slots) if slot.is_word)

    def without_stand_ins(self, output: str) -> str:
        return self._pattern.sub(lambda found: " " if found[0] in self._indices else found[0], output)

    def hidden_in(self, prefix: str) -> str:
        """Return a target prefix with the stand-in of each span that it holds."""
        for slot in self._slots:
            prefix = prefix.replace(slot.text, slot.stand_in, 1)
        return prefix

    def due(self, output: str) -> set[str]:
        """Return the stand-ins that may come next in an unfinished output."""
        written = [edit.slot for edit in self._found(output) if edit.slot is not None]
        done = set(written)
        opened = [
            index
            for index in written
            if self._slots[index].depth > 0 and self._slots[index].partner not in done
        ]
        paired = [index for index in opened if self._slots[index].partner is not None]
        return {
            slot.stand_in
            for index, slot in enumerate(self._slots)
            if index not in done
            and (slot.depth >= 0 or slot.partner is None or [slot.partner] == paired[-1:])
        }

    def warnings(self, output: str) -> list[Notice]:
        if self.faults(output):
            return [_MISPLACED]
        order = [edit.slot for edit in self._found(output) if edit.slot is not None]
        unnumbered = [index for index in order if _UNNUMBERED.fullmatch(self._slots[index].text)]
        return [_SWAPPED] * (unnumbered != sorted(unnumbered))

    def restored(self, spans: list[Span], *, adds_lost: bool = True) -> list[Span]:
        """Return the output with each protected span exactly once, or without `adds_lost`, at most once."""
        output = "".join(span.text for span in spans)
        restored, end = [], 0
        for start, stop, index in self._edits(output) if adds_lost else self._found(output):
            text, (left, right) = "", (False, output[start - 1 : start] in " ")
            if index is not None:
                slot = self._slots[index]
                text, (left, right) = slot.text, slot.padded
                if start == stop:  # The model lost it.
                    text, left, right = _spaced(slot, output, start), False, False
            start -= left and start > end and output[start - 1] == " "
            restored += [*cut(spans, start, end), Span(text, None)]
            end = max(end, stop + (right and output[stop : stop + 1] == " "))
        return [span for span in restored + cut(spans, len(output), end) if span.text]

    def _found(self, output: str) -> Iterator[_Edit]:
        waiting = {stand_in: iter(indices) for stand_in, indices in self._indices.items()}
        for match in self._pattern.finditer(output):
            if match[0] in waiting:
                yield _Edit(*match.span(), next(waiting[match[0]], None))

    def _edits(self, output: str) -> list[_Edit]:
        """Keep what the model placed, and add what it lost. If the tags then cross, place them all anew."""
        found = list(self._found(output))
        edits = self._completed(found, output)
        if self._nests([edit.slot for edit in edits if edit.slot is not None]):
            return edits
        untagged = [
            edit._replace(slot=None) if edit.slot is not None and self._slots[edit.slot].depth else edit
            for edit in found
        ]
        return self._completed(untagged, output)

    def _completed(self, found: list[_Edit], output: str) -> list[_Edit]:
        """Put each lost span between words, as far into the output as it was into the source."""
        placed = {edit.slot for edit in found}
        gaps = [0, *(space.start() for space in re.finditer(r"\s+", output)), len(output)]
        edits, at = list(found), 0
        for index, slot in enumerate(self._slots):
            if index not in placed:
                after = bisect_left(gaps, wanted := min(slot.place, 1) * len(output))
                at = max(at, min(gaps[max(after - 1, 0) : after + 1], key=lambda gap: abs(gap - wanted)))
                edits.append(_Edit(at, at, index))
        return sorted(edits, key=lambda edit: edit[:2])

    def _nests(self, order: list[int]) -> bool:
        """Tell whether pairs nest, and tags without a partner keep their order outside all pairs."""
        opened: list[int] = []
        last_lone = -1
        for index in order:
            if not (slot := self._slots[index]).depth:
                continue
            if slot.partner is None:
                if opened or index < last_lone:
                    return False
                last_lone = index
            elif slot.depth > 0:
                opened.append(index)
            elif not opened or opened.pop() != slot.partner:
                return False
        return True


def _spaced(slot: _Slot, output: str, at: int) -> str:
    if slot.depth or not output:
        return slot.text
    return f" {slot.text}" if at else f"{slot.text} "


def _merged(segment: Segment) -> Segment:
    """Make one span of an element with no word to translate, and of spans that touch."""
    marks, pairs = segment.marks, segment.partners()
    words = [at for at, character in enumerate(segment.blanked()) if character.isalnum()]
    merged: list[Mark] = []
    for index, mark in enumerate(marks):
        if merged and mark.start < merged[-1].end:
            continue
        if mark.depth > 0 and index in pairs:
            end = marks[pairs[index]].end
            if bisect_left(words, mark.start) == bisect_left(words, end):
                mark = Mark(
                    mark.start, end, is_word=any(each.is_word for each in marks[index : pairs[index]])
                )
        if merged and merged[-1].end == mark.start and not (mark.depth or merged[-1].depth):
            mark = Mark(merged[-1].start, mark.end, is_word=merged.pop().is_word or mark.is_word)
        merged.append(mark)
    return replace(segment, marks=merged)


def _unescaped(segment: Segment, taken: set[str], tokenizer: Tokenizer) -> dict[int, str]:
    """Give each entity its own sign, such as `&`, as its stand-in, unless that could be mistaken."""
    spans = (segment.text[mark.start : mark.end] for mark in segment.marks)
    entities = {index: span for index, span in enumerate(spans) if span.startswith("&")}
    signs = {index: html.unescape(entity) for index, entity in entities.items()}
    spellings = Counter(map(html.unescape, set(entities.values())))
    return {
        index: sign
        for index, sign in signs.items()
        if _SIGN.fullmatch(sign)
        and sign not in taken
        and spellings[sign] == 1
        and not tokenizer.unknowns(sign)
    }


def _bracketed(segment: Segment, pairs: dict[int, int], brackets: list[str]) -> dict[int, str]:
    """Give pairs of tags brackets. Two share a kind only if they are the same and neither holds the other."""
    stand_ins: dict[int, str] = {}
    kinds: dict[str, str] = {}
    closed_at: dict[str, int] = {}
    for index, mark in enumerate(segment.marks):
        if mark.depth > 0 and index in pairs:
            if (tag := segment.text[mark.start : mark.end]) not in kinds and len(kinds) < len(brackets):
                kinds[tag] = brackets[len(kinds)]
            if tag in kinds and closed_at.get(tag, -1) < index:
                stand_ins[index], stand_ins[pairs[index]] = kinds[tag][0], kinds[tag][1]
                closed_at[tag] = pairs[index]
    return stand_ins
