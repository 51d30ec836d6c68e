"""Splitting paragraphs, for translators that were trained on single sentences.

sentencex finds most ends of sentences. The rules here add those that it misses, and keep ordinals whole.
"""

import re
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import accumulate, pairwise

from blockdraft.text.wrapping import CJK, opens_sentence, split_at_hard_breaks

_ITEM_NUMBER = re.compile(r"\d{1,3}[.)]")
_SPACE = re.compile(r"\s")
_SPACES = re.compile(r"\s+")
_HYPHENATED = re.compile(r"\w-\s+(?!(?:and|or|to|und|oder)\s)\w")  # but not "pre- and post-war"
_OPENING, _CLOSING = "\"'([“\u2018„«「『\uff08", "\"')]”\u2019“»」』\uff09"
_QUOTE = re.compile(rf"(?!(?<=\w)['\u2019]\w)[{re.escape(_OPENING + _CLOSING)}]")
_AFTER_STOP = re.compile(r"""(["')\]”\u2019»」』\uff09]{0,3})(\s*)""")
_QUOTATION = re.compile(r"""(?<=[:,]\s)["“«]|(?<=\uff1a)[“「]|(?<=\s)\(""")
# These are a run of stops, the stops of Khmer and Tibetan, and in Thai a space that is not beside a name.
_OTHER_END = re.compile(r"(?<=[!?]{2})\s+(?=\w)|[។៕།༎][\s།]*|(?<=[ก-๛]{11}[ก-ๅ็-๎]) +(?=[ก-ไ][ก-๛]{11})")
_DOUBTFUL_END = re.compile(r"(?:…|\b(?:No|etc)\.)\s+(?=(\w+))")
# sentencex takes "me." for Maine and "no." for a number, but few English abbreviations precede a capital.
_ENGLISH_END = re.compile(
    r"(?<![\w.])(?!(?:vs|cf|ref|etc|al|de|esp|feat|ft|st|mrs?|ms|dr)\.)[a-z]{2,}\.\s+(?=[A-Z][a-z ])"
)
_ABBREVIATION = re.compile(r"\b(?:approx|incl|excl|mln|bln|bn|Ltd|[^\W\d_a-z])\.\s+(?=(\w+))")
_NO_START = re.compile(
    r"[:;,]|[-\u2013—] [a-z]|(?<=[?!][\"”] )(?:[A-Z]\w+ ){1,3}(?:asked|said|wrote|replied)\b"
)
_ORDINAL = re.compile(r"(?<![\w.,:])\d{1,3}\.\s+(?=(\w+))")
_WRITE_ORDINALS_WITH_A_STOP = frozenset("bs cs da de et fi hr hu is lv nb nn no pl sk sl sr tr".split())  # noqa: SIM905
_MAX_WORD = 40  # characters
_WINDOW = 2000  # characters; sentencex takes quadratic time to pair quotes


def has_words(text: str) -> bool:
    return any(map(str.isalnum, text))


def is_sentence(piece: str) -> bool:
    """Tell whether a piece of a split text has words, and is more than a list item's number."""
    return has_words(piece) and not _ITEM_NUMBER.fullmatch(piece)


def split_sentences(text: str, language: str | None) -> list[str]:
    """Return sentences and what stands between them, which join to `text`. They keep their line breaks."""
    code = iso_639_1(language or "en")
    segments = [
        run[start:end]
        for run in split_at_hard_breaks(text, partial(_ends_sentence, language=code))
        for start, end in pairwise(sorted({0, *_cuts(run, code), len(run)}))
    ]
    return [part for segment in segments for part in segment.partition(segment.strip() or segment) if part]


def unwrapped(piece: str) -> str:
    """Replace each lone line break between words by a space. Blank lines and space at the ends stay."""

    def joint(space: re.Match[str]) -> str:
        start, end = space.span()
        if start == 0 or end == len(piece) or len(f"{space[0]}.".splitlines()) != 2:
            return space[0]
        is_cjk = CJK.match(piece, start - 1) and CJK.match(piece, end)
        return "" if is_cjk or piece[start - 1] == "\xad" or _HYPHENATED.match(piece, start - 2) else " "

    return _SPACES.sub(joint, piece)


@lru_cache(256)
def iso_639_1(language: str) -> str:
    """Return `es` for `es_XX` or `spa_Latn`. A language without two letters keeps its three."""
    code = language.lower().replace("-", "_").partition("_")[0]
    if len(code) != 3 or not (code.isascii() and code.isalpha()):
        return code
    from langcodes import standardize_tag

    return standardize_tag(code, macro=True)


def _cuts(line: str, language: str) -> set[int]:
    cuts = {*_boundaries(line, language), *(end.end() for end in _OTHER_END.finditer(line))}
    cuts |= {end.end() for end in _DOUBTFUL_END.finditer(line) if opens_sentence(end[1])}
    cuts |= {end.end() for end in _ENGLISH_END.finditer(line)} if language == "en" else set()
    cuts |= set(_quoted_boundaries(line, language))
    for no_end in (_ABBREVIATION, _ORDINAL) if language in _WRITE_ORDINALS_WITH_A_STOP else [_ABBREVIATION]:
        cuts -= {end.end() for end in no_end.finditer(line) if not opens_sentence(end[1])}
    cuts = {at for at in cuts if not _NO_START.match(line, at)}
    if cuts:
        for start, end in pairwise(sorted({0, *cuts, len(line)})):
            cuts |= {start + at for at in _around_lone_quotes(line[start:end].rstrip())}
    return cuts


def _quoted_boundaries(line: str, language: str) -> Iterator[int]:
    """sentencex ends no sentence inside quotes or brackets, so it is asked again without them."""
    if (bare := _QUOTE.sub(" ", line)) == line:
        return
    for before, boundary in pairwise([0, *_boundaries(bare, language)]):
        stop = before + len(bare[before:boundary].rstrip())
        after = _AFTER_STOP.match(line, stop)
        assert after is not None
        following = bare[boundary : boundary + 1]
        # A name may go on the sentence, as in: "Why?" Ann asked.
        goes_on = after[1] and line[stop - 1] in "!?" and ")" not in after[1]
        if (
            (after[2] or CJK.match(following))
            and following.isalnum()
            and not (following.islower() or goes_on)
        ):
            yield after.end()


def _around_lone_quotes(sentence: str) -> Iterator[int]:
    """Cut off a quote or bracket whose partner is in another sentence, since a model would add one."""
    if len(quotes := [quote.start() for quote in _QUOTE.finditer(sentence)]) % 2 == 0:
        return
    if quotes[0] == 0 and sentence[0] in _OPENING:
        yield 1
    elif quotes[-1] == len(sentence) - 1 and sentence[-1] in _CLOSING:
        yield quotes[-1]
    elif _QUOTATION.match(sentence, quotes[-1]):
        yield from (quotes[-1], quotes[-1] + 1)


def _ends_sentence(word: str, next_word: str, language: str) -> bool:
    """sentencex is shown neither quotes nor a number, since it ends no sentence inside or before them."""
    if not word.endswith("."):
        return not next_word[0].islower() or word.endswith(("!", "?"))
    shown = next_word[:_MAX_WORD] if next_word[0].isalpha() else "Word"
    return len(_sentence_lengths(f"x {word[-_MAX_WORD:].lstrip(_OPENING)} {shown} x", language)) > 1


def _boundaries(line: str, language: str) -> Iterator[int]:
    start = 0
    while True:
        lengths = _sentence_lengths(line[start : start + _WINDOW], language)
        inner = [start + end for end in accumulate(lengths[:-1])]
        yield from inner
        if start + _WINDOW >= len(line):
            return
        start = max([*inner, start + _WINDOW // 2])


def _sentence_lengths(text: str, language: str) -> list[int]:
    import sentencex

    try:
        sentences = sentencex.segment(language, text := _SPACE.sub(" ", text))  # It panics at other spaces.
    except BaseException as error:  # Rust's panics are no `Exception`, and have no class to import
        if type(error).__name__ != "PanicException":
            raise
        sentences = []
    return list(map(len, sentences)) if "".join(sentences) == text else [len(text)]
