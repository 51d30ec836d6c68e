"""Finding what a translation must leave unchanged: placeholders, tags, entities, URLs, addresses, emoji."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise

import regex

from blockdraft.text.sentences import is_sentence

_PRINTF = r"%(?:\d+\$|\(\w+\))?[-+0\#]{0,4}(?:\d++|\*)?(?:\.(?:\d++|\*))?(?:hh?|ll?|z)?[sSdifuxXeEgGcpr@]"
_PATH = r"""(?:[^\s<>"()\u3000-\u303f\uff01-\uff1f]|\([^\s<>"()]*\))+(?<![.,;:!?'\]»”])"""
# No branch scans past the next place where it could start, so the time is linear.
_PROTECTED = regex.compile(
    rf"""
    (?P<verbatim> <(?P<element>(?i:script|style|code|pre))\b[^<>]*+>
                  (?:(?!</?(?P=element)\b).)*+ </(?P=element)\s*>
                | <!--(?:(?!<!--|-->).)*+--> | <!\[CDATA\[(?:(?!<!\[|\]\]>).)*+\]\]> | <[!?]\w[^<>]*+> )
    | (?P<tag> <(?P<slash>/?)(?P<name>[A-Za-z][\w:.-]*+|\d++)(?:\s(?:"[^"<]*+"|'[^'<]*+'|[^<>])*+|/)?> )
    | (?P<emoji> (?=[\p{{Extended_Pictographic}}\p{{Regional_Indicator}}]|[\#*\d]\ufe0f?\u20e3)\X )
    | [$%\#]?\{{(?:[^{{}}]|\{{(?:[^{{}}]|\{{(?:[^{{}}]|\{{[^{{}}]*+\}})*+\}})*+\}})*+\}}
    | %[A-Za-z_]\w++% | (?<!\d){_PRINTF} | {_PRINTF}(?!\w) | %% | (?<!\d)%\d++
    | &(?:\w{{2,32}}|\#\d{{1,7}}|\#[xX][\da-fA-F]{{1,6}});
    | (?<![\w.+@-]) (?: (?:[A-Za-z][A-Za-z\d+]{{1,15}}://|www\.|mailto:){_PATH}
                     | [\w.+-]++@[\w-]++(?:\.[\w-]++)++
                     | (?:[\w-]++\.)+(?:com|org|net|edu|gov|io)\b(?:/{_PATH})? )
    | https?://{_PATH}
    """,
    regex.VERBOSE | regex.DOTALL,
)
_BLOCK = regex.compile(
    r"p|div|li|[uod]l|d[td]|h[1-6r]|t(?:[rdh]|able|head|body|foot|itle)|html|head|body|section|article|header"
    r"|footer|nav|main|aside|form|option|select|blockquote|(?:fig)?caption|figure|meta|link|script|style|pre"
)
_VOID = ("br", "img", "input", "wbr", "hr", "meta", "link")
_SENTENCE_END = regex.compile(r"""\p{Sentence_Terminal}["'”»)]*\s*\Z""", regex.REVERSE)


@dataclass(frozen=True)
class Mark:
    """A protected span of a text."""

    start: int
    end: int
    depth: int = 0  # 1 for an opening tag, and -1 for a closing one
    name: str = ""  # of a tag
    is_word: bool = True  # whether it stands for a part of the sentence, as a tag or an emoji does not


def find_marks(text: str) -> list[Mark]:
    marks = []
    for found in _PROTECTED.finditer(text):
        name = (found["name"] or found["element"] or "").lower()
        is_single = not found["tag"] or name in _VOID or found[0].endswith("/>")
        depth = 0 if is_single else -1 if found["slash"] else 1
        is_word = name == "code" or not (found["verbatim"] or found["tag"] or found["emoji"])
        marks.append(Mark(found.start(), found.end(), depth, name, is_word))
    return marks


def partners(marks: list[Mark]) -> dict[int, int]:
    """From the index of each tag of a pair to that of the other."""
    pairs: dict[int, int] = {}
    opened: list[int] = []
    for index, mark in enumerate(marks):
        if mark.depth > 0:
            opened.append(index)
        elif mark.depth < 0 and opened and marks[opened[-1]].name == mark.name:
            pairs[index] = opened.pop()
            pairs[pairs[index]] = index
        elif mark.depth < 0:  # nothing may move across a tag that is out of place
            opened.clear()
    return pairs


def without_marks(text: str, marks: list[Mark], word: str = " ") -> str:
    """Of the same length. Those that stand for words are filled with `word`."""
    ends = [0, *(mark.end for mark in marks)]
    parts = (
        text[end : mark.start] + (word if mark.is_word else " ") * (mark.end - mark.start)
        for end, mark in zip(ends, marks, strict=False)
    )
    return "".join(parts) + text[ends[-1] :]


def segments(text: str, split: Callable[[str], list[str]] | None) -> Iterator[tuple[str, bool]]:
    """Pieces that join to `text`, and whether each is to be decoded. `split` cuts text into sentences."""
    for block in _blocks(text):
        for piece in _sentences(block, split) if split else [block]:
            start, end = _core(piece)
            parts = (piece[:start], False), (piece[start:end], True), (piece[end:], False)
            yield from (part for part in parts if part[0])


def _blocks(text: str) -> list[str]:
    """Cut at each block element's tag, and at an emoji or a lone tag that follows a sentence."""
    cuts, before = [0], 0
    for mark in find_marks(text):
        is_between = not (mark.is_word or mark.depth) and _SENTENCE_END.search(text, before, mark.start)
        if is_between or _BLOCK.fullmatch(mark.name):
            cuts += [mark.start, mark.end]
        before = mark.end
    return [text[start:end] for start, end in pairwise([*cuts, len(text)])]


def _sentences(text: str, split: Callable[[str], list[str]]) -> list[str]:
    """Each keeps the tags that open just before it and that close just after it."""
    marks = find_marks(text)
    pieces, cuts = split(without_marks(text, marks, "X")), [0]
    openings, before = {mark.start for mark in marks if mark.depth > 0}, 0  # where the last sentence ended
    for (start, end), piece in zip(pairwise([0, *accumulate(map(len, pieces))]), pieces, strict=True):
        if not piece.isspace():
            cuts += [next((at for at in range(before, start) if at in openings), start)] * bool(before)
            before = end
    inside = {at for mark in marks for at in range(mark.start + 1, mark.end)}
    return [text[start:end] for start, end in pairwise([*(at for at in cuts if at not in inside), len(text)])]


def _core(text: str) -> tuple[int, int]:
    """Without the space, emoji and tags at either end, unless a tag's partner lies inside."""
    marks = find_marks(text)
    if not is_sentence(without_marks(text, marks).strip()):
        return 0, 0
    filled, pairs = without_marks(text, marks, "X"), partners(marks)
    start, end = len(filled) - len(filled.lstrip()), len(filled.rstrip())
    first, last = start, end
    for index, other in pairs.items():
        if first <= marks[other].start < last:
            start, end = min(start, marks[index].start), max(end, marks[index].end)
    return start, end
