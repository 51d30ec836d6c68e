"""Writing a segment's translation in the format of its document, with its spans and line breaks."""

import unicodedata
from bisect import bisect_left
from collections.abc import Iterator

import regex

from blockdraft.text.documents import Segment
from blockdraft.text.sentences import unwrapped
from blockdraft.text.stand_ins import Masked
from blockdraft.text.streaming import Span, cut
from blockdraft.text.wrapping import CJK

# A line that starts with a sign or a digit might be read as a list or a heading.
_GAP = regex.compile(rf"(?<=\S) +(?=\p{{L}}|\0)|(?<={CJK.pattern})(?=\p{{L}})(?={CJK.pattern})")
_ANY_GAP = regex.compile(r"(?<=\S) +")
_PAUSE_BONUS = 8  # A break goes this many characters out of its way to follow a comma.


def spliced(masked: Masked, written: list[Span], *, is_summary: bool = False) -> list[Span]:
    """Return what replaces the segment. If the model only copied it, that is the document's own text."""
    segment = masked.segment
    if _plain("".join(span.text for span in written)) == _plain(masked.text) and (
        segment.spellings or masked.stand_ins or "\n" not in segment.text
    ):
        return [Span(segment.source(), None)]
    spans = [
        span if span.drafted is None else span._replace(text=segment.escape(span.text))
        for span in masked.restored(written, adds_lost=not is_summary)
    ]
    return _with_breaks(spans, segment)


def _plain(text: str) -> list[str]:
    """Return the words of a text, less the differences that tokenizers remove."""
    return unicodedata.normalize("NFKC", unwrapped(text)).split()


def _with_breaks(spans: list[Span], segment: Segment) -> list[Span]:
    """Put each line break between words, as far into the translation as it was into the source."""
    outside = segment.blanked("X", "X")
    breaks = [each for each in segment.spellings if outside[each.at] == " " and {*"\r\n"} & {*each.source}]
    if not breaks:
        return spans
    needed = sum(each.must_stay for each in breaks)
    text = "".join(_searchable(spans, segment, hides_pairs=needed > 0))
    gaps = [gap.span() for gap in _GAP.finditer(text)]
    if len(gaps) < needed:
        gaps = [gap.span() for gap in _ANY_GAP.finditer(text)]
    if len(gaps) < len(breaks):
        breaks = [each for each in breaks if each.must_stay]
    gaps += [(len(text), len(text))] * (len(breaks) - len(gaps))
    wrapped, end, first = list[Span](), 0, 0
    for index, each in enumerate(breaks):
        wanted, last = each.at * len(text) // len(segment.text), len(gaps) - len(breaks) + index
        follows_pause = not segment.text[each.at - 1].isalnum()
        near = min(bisect_left(gaps, (wanted, 0), first), last)
        _, chosen = min(
            (abs(start - wanted) - _PAUSE_BONUS * (follows_pause and text[start - 1] in ",;:"), at)
            for at in range(max(near - 2, first), min(near + 2, last) + 1)
            for start in gaps[at][:1]
        )
        wrapped += [*cut(spans, gaps[chosen][0], end), Span(each.source, None)]
        end, first = gaps[chosen][1], chosen + 1
    return wrapped + cut(spans, len(text), end)


def _searchable(spans: list[Span], segment: Segment, *, hides_pairs: bool) -> Iterator[str]:
    """Yield a copy of the output with no gap inside a span, nor before one that could open a block.

    A subtitle's tags close within their cue, so its breaks do not go between a pair of them either.
    """
    paired = (segment.marks[index] for index in segment.partners()) if hides_pairs else ()
    depths, depth = {segment.source(mark.start, mark.end): mark.depth for mark in paired}, 0
    for text, drafted in spans:
        if drafted is not None and depth <= 0:
            yield text
            continue
        yield ("\0" if text[:1] in "[{%$" else "\1") * len(text)
        depth += depths.get(text, 0)
