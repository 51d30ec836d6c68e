"""The spans that are protected in any format: placeholders, entities, URLs, e-mail addresses and emoji."""

import regex

from blockdraft.text.documents.segment import Mark, Segment

_PRINTF = r"%(?:\d+\$|\(\w+\))?[-+0\#]{0,4}(?:\d++|\*)?(?:\.(?:\d++|\*))?(?:hh?|ll?|z)?[sSdifuxXeEgGcpr@]"
_PATH = r"""(?:[^\s<>"()\u3000-\u303f\uff01-\uff1f]|\([^\s<>"()]*\))+(?<![.,;:!?'\]»”])"""
# No branch scans past the next place where it could start, so the time is linear.
_SPAN = regex.compile(
    rf"""
    (?P<emoji> (?=[\p{{Extended_Pictographic}}\p{{Regional_Indicator}}]|[\#*\d]\ufe0f?\u20e3)\X )
    | [$%\#]?\{{(?:[^{{}}]|\{{(?:[^{{}}]|\{{(?:[^{{}}]|\{{[^{{}}]*+\}})*+\}})*+\}})*+\}}
    | %[A-Za-z_]\w++% | (?<!\d){_PRINTF} | {_PRINTF}(?!\w) | %% | (?<!\d)%\d++
    | &(?:\w{{2,32}}|\#\d{{1,7}}|\#[xX][\da-fA-F]{{1,6}});
    | (?<![\w.+@-]) (?: (?:[A-Za-z][A-Za-z\d+]{{1,15}}://|www\.|mailto:){_PATH}
                     | [\w.+-]++@[\w-]++(?:\.[\w-]++)++
                     | (?:[\w-]++\.)+(?:com|org|net|edu|gov|io)\b(?:/{_PATH})? )
    | https?://{_PATH}
    """,
    regex.VERBOSE,
)


def with_spans(segment: Segment) -> Segment:
    """Add the spans that lie outside the markup. Braces take in any tag that stands between them."""
    found = _SPAN.finditer(segment.blanked("<", "<"))
    marks: list[Mark] = []
    for mark in sorted([*segment.marks, *(Mark(*span.span(), is_word=not span["emoji"]) for span in found)]):
        if not marks or marks[-1].end <= mark.start:
            marks.append(mark)
    return Segment(segment.text, marks)
