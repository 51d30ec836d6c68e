"""The spans that are protected in any format: placeholders, code, addresses, emoji and light markup."""

from collections.abc import Iterator

import regex

from blockdraft.text.documents.segment import Mark, Segment

CHOICE = "{choice}"  # This names the mark of an ICU plural or select, whose branches are translated.
ONE = "{one}"  # This names the mark of a count that is 1.

_PRINTF = r"%(?:\d+\$|\(\w+\))?[-+0\#]{0,4}(?:\d++|\*)?(?:\.(?:\d++|\*))?(?:hh?|ll?|z)?[sSdifuxXeEgGcpr@]"
_PATH = r"""(?:[^\s<>"()\u3000-\u303f\uff01-\uff1f]|\([^\s<>"()]*\))+(?<![.,;:!?'\]»”])"""
_DESTINATION = r"\((?:[^()\n]|\([^()\n]*+\))*+\)"
_ENDINGS = (
    "com|org|net|edu|gov|io|co\\.uk|pdf|docx?|xlsx?|pptx?|csv|txt|zip|png|jpe?g|json|ya?ml|html|md|py|js"
)
# No branch scans past the next place where it could start, so the time is linear.
_SPAN = regex.compile(
    rf"""
    (?P<sign> (?=[\p{{Extended_Pictographic}}\p{{Regional_Indicator}}]|[\#*\d]\ufe0f?\u20e3)\X
              | (?:\\[nNrt])++ | (?<!\S)[:;]-?[()DP](?![\w(]) )
    | (?P<block> ```(?:[^`]|`(?!``))*+``` ) | ``(?:[^`\n]|`(?!`))++`` | (?<!\w)`[^`\n]++`
    | [$%\#]?\{{(?:[^{{}}]|\{{(?:[^{{}}]|\{{(?:[^{{}}]|\{{(?:[^{{}}]|\{{[^{{}}]*+\}})*+\}})*+\}})*+\}})*+\}}
    | %[A-Za-z_]\w++% | (?<!\d){_PRINTF} | {_PRINTF}(?!\w) | %% | (?<!\d)%\d++
    | \[\[[^\[\]\n]++\]\] | !\[[^\[\]\n]*+\]{_DESTINATION} | \$t?\([\w.:-]++\)
    | &(?:\w{{2,32}}|\#\d{{1,7}}|\#[xX][\da-fA-F]{{1,6}});
    | (?<![\w.+@-]) (?: (?:[A-Za-z][A-Za-z\d+]{{1,15}}://|www\.|mailto:){_PATH}
                     | [\w.+-]++@[\w-]++(?:\.[\w-]++)++
                     | (?:[\w-]++\.)+(?:{_ENDINGS})\b(?:/{_PATH})? )
    | https?://{_PATH}
    | (?<![\w:/.$@\#\\-]) (?: [$@\#][A-Za-z_]\w*+(?:[.-]\w++)*+ | :[a-z_]\w++(?::(?!\w))? | --[a-z][\w-]++
                           | [A-Z]:(?:\\[\w$-]++(?:\.\w++)*+)++ | ~?(?:/[\w-]++(?:\.\w++)*+){{2,}}+ )
    | (?<![A-Za-z\d_]) _*+[A-Za-z\d]++(?:_++[A-Za-z\d]++)++_*+ | (?<!\w)__[A-Za-z]++__
    """,
    regex.VERBOSE,
)
# These are the tags of BBCode and of game engines' rich text.
_BRACKET_TAG = regex.compile(r"\[(?P<end>/)?(?P<name>[a-zA-Z]++)(?P<value>=[^\[\]\n]++)?\]")
_VALUE_TAG = regex.compile(r"<([a-zA-Z-]++)=[^<>\n]++>")
_PAIR = regex.compile(
    rf"(?<!!)(\[)[^\[\]\n]++(\]{_DESTINATION}) | (\*\*|~~)[^*~\s][^*~\n]*+(\3)", regex.VERBOSE
)
_CHOICE = regex.compile(r"\{\s*\w+\s*,\s*(?:plural|select|selectordinal)\s*,")
_BRANCH = regex.compile(r"([^\s{}]++)\s*+\{((?:[^{}]|(?P<inner>\{(?:[^{}]|(?&inner))*+\}))*+)\}")
_COUNT = regex.compile(r"(?P<inner>\{(?:[^{}]|(?&inner))*+\})(*SKIP)(*FAIL)|#")


def with_spans(segment: Segment) -> Segment:
    """Add the spans that lie outside the markup. Braces take in any tag that stands between them."""
    segment = segment.with_marks(_light_markup(segment))
    marks = [
        Mark(
            *span.span(),
            name=CHOICE * bool(_CHOICE.match(span[0])),
            is_word=not (span["sign"] or span["block"]),
            splits=bool(span["block"]),
        )
        for span in _SPAN.finditer(segment.blanked("<", "<"))
    ]
    return segment.with_marks(marks)


def with_branches(choice: Segment) -> Segment:
    """Mark the syntax of an ICU plural or select in place of the whole, so that its branches are text."""
    marks, end = [], 0
    for branch in _BRANCH.finditer(choice.text, 1):
        marks.append(Mark(end, branch.start(2), splits=True))
        end, name = branch.end(2), ONE * (branch[1] in ("one", "=1"))
        counts = _COUNT.finditer(choice.text, branch.start(2), end)
        marks += (Mark(*count.span(), name=name, is_word=True) for count in counts)
    return Segment(
        choice.text, [*marks, Mark(end, len(choice.text), splits=True)], choice.spellings, choice.escape
    )


def _light_markup(segment: Segment) -> Iterator[Mark]:
    """Yield the tags of BBCode and rich text, and the two ends of Markdown's links and strong emphasis."""
    text = segment.blanked("\0", "\0")
    tags = list(_BRACKET_TAG.finditer(text))
    closed = {tag["name"].lower() for tag in tags if tag["end"]}
    for tag in tags:
        if (name := tag["name"].lower()) in closed or tag["value"]:
            yield Mark(*tag.span(), -1 if tag["end"] else int(name in closed), name)
    for tag in _VALUE_TAG.finditer(text):
        yield Mark(*tag.span(), 1, tag[1].lower())
    for pair in _PAIR.finditer(text):
        first = 1 if pair[1] else 3
        yield from (Mark(*pair.span(first), 1, pair[first]), Mark(*pair.span(first + 1), -1, pair[first]))
