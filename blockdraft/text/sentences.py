"""Splitting paragraphs, for translators that were trained on single sentences."""

import re
from collections.abc import Collection, Iterator
from functools import lru_cache, partial
from itertools import accumulate, pairwise

from blockdraft.text.wrapping import CJK, split_at_hard_breaks

# What an input may start with that each of its sentences needs: T5's task, or the tag of a language or
# style, as Marian, MADLAD and M2M100 spell it.
_TASK = re.compile(r"translate (?:from )?\w{1,40} (?:in)?to \w{1,40}(?: \w{1,40})?:", re.IGNORECASE)
_TAG = re.compile(r">>[\w-]{1,40}<<|<2[^\W\d][\w-]{0,40}>|__[a-z]{2,3}(?:[_-][^\W_]{2,8})?__")
# Added tokens that belong to the first sentence: words, placeholders, markup, and a tokenizer's own.
_NOT_A_TAG = re.compile(
    r"[\W_]*|(?:[^\W_]|[-' ])+|%\w|\{\w*\}|</.*|<.*/>|<(?:\w|h\d|extra_id_\d+|pad|unk|mask\w*)>"
)
_ITEM_NUMBER = re.compile(r"\d{1,3}[.)]")
_GAP = re.compile(r"\s{0,8}")
_MAX_TAGS = 8  # an instruction is repeated for each sentence, so its length is bounded
_SPACE = re.compile(r"\s")
_SPACES = re.compile(r"\s+")
_HYPHENATED = re.compile(r"\w-\s+(?!(?:and|or|to|und|oder)\s)\w")  # but not "pre- and post-war"
_OPENING = "\"'([“„«"
_MAX_WORD = 40  # characters
_WINDOW = 2000  # characters; sentencex takes quadratic time to pair quotes


def has_words(text: str) -> bool:
    return any(map(str.isalnum, text))


def is_sentence(piece: str) -> bool:
    """Tell whether a piece of a split text has words, and is more than a list item's number."""
    return has_words(piece) and not _ITEM_NUMBER.fullmatch(piece)


def split_instruction(text: str, tags: Collection[str] = ()) -> tuple[str, str]:
    """Return the task or tags that start a text, and the rest. `tags` are the checkpoint's added tokens."""
    end, start = 0, _after_gap(text, 0)
    for _ in range(_MAX_TAGS):
        found = _TAG.match(text, start) or _TASK.match(text, start)
        if not (tag := found[0] if found else _added_tag(text, start, tags)):
            break
        end = start = _after_gap(text, start + len(tag))
    return text[:end], text[end:]


def split_sentences(text: str, language: str | None) -> list[str]:
    """Return sentences and the space around them, which join to `text`. They keep their line breaks."""
    code = iso_639_1(language or "en")
    segments = [
        run[start:end]
        for run in split_at_hard_breaks(text, partial(_ends_sentence, language=code))
        for start, end in pairwise([0, *_boundaries(run, code), len(run)])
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


def _after_gap(text: str, start: int) -> int:
    gap = _GAP.match(text, start)
    return gap.end() if gap else start


def _added_tag(text: str, start: int, tags: Collection[str]) -> str | None:
    tag = max((tag for tag in tags if text.startswith(tag, start)), key=len, default="")
    following, closing = text[start + len(tag) : start + len(tag) + 1], f"</{tag[1:]}"
    if _NOT_A_TAG.fullmatch(tag) or closing in tags or closing in text:
        return None
    return None if tag[-1].isalnum() and following.isalnum() else tag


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
