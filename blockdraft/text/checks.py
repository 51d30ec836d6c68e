"""Telling that a translation is invented, cut short or no translation at all, from its text alone."""

from collections import Counter
from enum import Enum
from typing import NamedTuple

import regex

from blockdraft.bundle.manifest import Purpose
from blockdraft.text.detection import MIN_BYTES, WORD, guess, is_detectable
from blockdraft.text.sentences import has_words

# Unlike speech, a quoted title has no punctuation at its end, and may stay in its own language.
_TITLE = regex.compile(r"""(?<=\w,? )["“„«'\u2018] ?([^"“”„«»\n]{1,120}?\w) ?["“”»'\u2019](?!\w)""")
_COPIED_WORDS = 6
# A wrong language needs such a lead over the target. The less likely the mistake, the more it needs.
_LEAD_OF_A_COPY, _LEAD_OF_SOURCE_OR_ENGLISH, _LEAD_OF_A_SIMILAR_SOURCE, _LEAD_OF_A_THIRD = 0.7, 1.1, 2.8, 4.4
_SURE_LEAD = 1.2  # A language with this lead over the runner-up is beyond doubt.
_LOOP_TOKENS = 4  # A loop repeats a run of this many tokens.


class Fault(Enum):
    """Each value ends the sentence "It is left as it was, since ..."."""

    EMPTY = "the model wrote nothing for it"
    LOOP = "the model repeated itself"
    LONG = "the model's output was far too long"
    SHORT = "the model's output was far too short"
    LANGUAGE = "the model did not write the target language"
    SPAN = "the model lost a protected span"
    AMOUNT = "the model lost or changed a number"
    DOUBT = "the model was unsure of its output, and did not repeat it"
    FRAME = "the model did not keep it a quotation"
    LETTERS = "the model's vocabulary lacks its letters"
    SOURCE = "it is over the model's limit"


class Sample(NamedTuple):
    """A source or an output. Tokens compare across scripts, and characters across vocabularies."""

    text: str
    tokens: list[int]

    def is_over(self, other: "Sample", ratio: float, tokens: int, characters: int) -> bool:
        return (
            len(self.tokens) > ratio * len(other.tokens) + tokens
            and len(self.text) > ratio * len(other.text) + characters
        )


def find_fault(source: Sample, output: Sample, purpose: Purpose, *, is_whole: bool) -> Fault | None:
    """An output that a caller's limit has cut is not whole, and so may be short."""
    if is_whole and not has_words(output.text):
        return Fault.EMPTY
    if _repeats(output.tokens) >= max(4, 2 * _repeats(source.tokens) + 1):
        return Fault.LOOP
    if output.is_over(source, 1.5, 3, 18):
        return Fault.LONG
    if is_whole and source.is_over(output, 1.4, 3, 12):
        return Fault.SHORT
    return Fault.LANGUAGE if _is_wrong_language(source.text, output.text, purpose) else None


def agree(first: str, second: str) -> bool:
    """Tell whether most of each of two translations is in the other, by runs of four characters."""
    one, other = (
        {text.lower()[at : at + 4] for at in range(max(len(text) - 3, 1))} for text in (first, second)
    )
    return 2 * len(one & other) >= max(len(one), len(other))


def _repeats(tokens: list[int]) -> int:
    runs = zip(*(tokens[start:] for start in range(_LOOP_TOKENS)), strict=False)
    return max(Counter(runs).values(), default=0)


def _is_wrong_language(source: str, output: str, purpose: Purpose) -> bool:
    titles = {title[1] for title in _TITLE.finditer(source)}
    output = _TITLE.sub(lambda title: "" if title[1] in titles else title[0], output)
    given, written = WORD.findall(source), WORD.findall(output)
    own, target = purpose.source_language, purpose.target_language
    if [*map(str.casefold, given)] == [*map(str.casefold, written)]:  # Names and single words may be copied.
        if not any(len(word) > 1 and not word[0].isupper() for word in given[1:]):
            return False
        copy = guess(" ".join(given))
        return not (copy.is_language(target) and copy.lead() > _SURE_LEAD)
    names = {word for word in given[1:] if word[0].isupper()}
    found = guess(" ".join(word for word in written if word not in names))
    is_own, lead = found.is_language(own), found.lead(target)
    if target is not None and not is_detectable(target):
        return found.size >= MIN_BYTES and found.language == "en" and lead > _LEAD_OF_A_COPY
    if run := _copied_run(given, written):
        copy = guess(run)
        if copy.is_language(own) and copy.lead(target) > _LEAD_OF_A_COPY:
            return True
    if found.size < MIN_BYTES or found.is_language(target):
        return False
    if target is None:
        return is_own and lead > _LEAD_OF_SOURCE_OR_ENGLISH
    from langcodes import tag_distance

    is_similar = tag_distance(target, found.language) <= 25  # This is CLDR's bound for alike languages.
    if found.language == "en" or (is_own and not is_similar):
        return lead > _LEAD_OF_SOURCE_OR_ENGLISH
    if is_own:
        return lead > _LEAD_OF_A_SIMILAR_SOURCE
    return not is_similar and lead > _LEAD_OF_A_THIRD and found.lead() > _SURE_LEAD


def _copied_run(given: list[str], written: list[str]) -> str:
    """Return a stretch of prose that the model has copied, if there is one."""
    runs, copies = (
        [*zip(*(words[at:] for at in range(_COPIED_WORDS)), strict=False)] for words in (given, written)
    )
    shared = (run for run in {*runs} & {*copies} if sum(map(str.islower, run)) >= _COPIED_WORDS - 1)
    return " ".join(min(shared, default=()))
