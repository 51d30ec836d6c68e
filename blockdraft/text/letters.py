"""Characters that a vocabulary lacks: carrying them over from a source, and restoring them in an output."""

import math
import unicodedata
from collections.abc import Iterator
from dataclasses import replace

import regex

from blockdraft.errors import InputError
from blockdraft.text.context import Context
from blockdraft.text.decoding import Task, together
from blockdraft.text.documents import Mark, Segment
from blockdraft.text.inputs import for_scoring
from blockdraft.text.output import Output
from blockdraft.text.prompt import Prompt
from blockdraft.text.tokenizer import Tokenizer

UNFILLED = "\ufffd"

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_EDGE = r"""\s.,;:!?'"()\[\]«»„“”\u2018\u2019\u2013—"""
_WORD = regex.compile(rf"[{_UNSPACED}]|[^{_EDGE}{_UNSPACED}]++(?:[.,:!?][^{_EDGE}{_UNSPACED}]++)*+|\S")
_NORMALISED_AWAY = regex.compile(r"[\p{No}\p{So}]")  # Tokenizers turn 10² into 102.
_ALPHABETS = {
    "de": "äöüß",
    "es": "áéíñóúü",
    "fr": "àâçéèêëîïôœùû",
    "it": "àèéìòù",
    "pt": "áàâãçéêíóôõú",
    "ro": "ăâîșț",
}
_WORDS_OF_ONE_LETTER = "àèé"
_MAX_GAPS = 6  # Each gap costs a request for each candidate, and an output with more is beyond repair.
_TOKEN_COST = 2.0  # In nats. A vocabulary spells a real word in fewer tokens than a false one.
_MAX_LOSS = 20.0  # A word with the right letter is at most this many nats less likely than one with a gap.


def with_unspellable(segment: Segment, tokenizer: Tokenizer) -> Segment:
    """Protect each word that the model could not read, or could not write again."""
    text = segment.blanked()
    if not (tokenizer.unknowns(text) or _NORMALISED_AWAY.search(text)):
        return segment
    words = (word for word in _WORD.finditer(text) if not _can_spell(word[0], tokenizer))
    return segment.with_marks(Mark(*word.span(), is_word=any(map(str.isalnum, word[0]))) for word in words)


def restore_letters(context: Context, prompt: Prompt, output: Output) -> Task[Output]:
    """Fill each gap with the likeliest letter of the target's alphabet that the vocabulary lacks.

    The model cannot score that letter, so it scores the output with the nearest spelling that it knows.
    """
    gaps = output.tokens.count(context.tokenizer.target_unknown)  # type: ignore[arg-type]
    output = replace(output, letters=[UNFILLED] * gaps) if gaps else output
    if (
        not (0 < gaps <= _MAX_GAPS and context.has_logits)
        or len(pieces := output.written.split(UNFILLED)) != gaps + 1
    ):
        return output
    scoring = replace(context, options=for_scoring(context.options))

    def score(gap: int, spelling: str) -> Task[float]:
        text = UNFILLED.join(pieces[: gap + 1]) + spelling + UNFILLED.join(pieces[gap + 1 :])
        try:
            rules, ids = context.prompter.targets.whole(
                text.replace(UNFILLED, missing), prompt.rules, scoring.options
            )
        except InputError:
            return -math.inf
        [scored] = yield from scoring.decode(Prompt(prompt.source_ids, rules, [], target_prefix=ids))
        return math.fsum(each.logprob - _TOKEN_COST for each in scored.logprobs)

    def choose(gap: int) -> Task[str]:
        spellings = {UNFILLED: UNFILLED} | dict(_candidates(context, pieces[gap], pieces[gap + 1]))
        scores = yield from together(score(gap, spelling) for spelling in spellings.values())
        scores[0] -= _MAX_LOSS
        return max(zip(scores, spellings, strict=True))[1]

    missing = "\U00020000"  # No vocabulary with gaps has this character, so it is encoded as one.
    letters = yield from together(map(choose, range(gaps)))
    return replace(output, letters=letters)


def _can_spell(word: str, tokenizer: Tokenizer) -> bool:
    if tokenizer.unknowns(word):
        return False
    return all(
        sign in tokenizer.decode(tokenizer.encode_target(word)) for sign in _NORMALISED_AWAY.findall(word)
    )


def _candidates(context: Context, before: str, after: str) -> Iterator[tuple[str, str]]:
    """Yield each letter that may stand between two texts, with the spelling that is scored in its place."""
    tokenizer = context.tokenizer
    alphabet = _ALPHABETS.get(context.purpose.target_language or "") or "".join(_ALPHABETS.values())
    # A capital starts a noun or a sentence, or stands among other capitals.
    starts_word, starts_sentence = not before[-1:].isalpha(), not regex.search(r"[\w,]\s*\Z", before)
    is_capital = before[-1:].isupper() and after[:1].isupper()
    is_capital |= starts_word and (starts_sentence or after[:1].isupper())
    is_alone = starts_word and not after[:1].isalpha()  # Then it is more likely a sign than a letter.
    for small in (each for each in dict.fromkeys(alphabet) if not is_alone or each in _WORDS_OF_ONE_LETTER):
        is_known = tokenizer.target_unknown not in tokenizer.encode_target(small)
        letter = small.upper() if is_capital or (starts_word and is_known) else small
        if len(letter) == 1 and tokenizer.target_unknown in tokenizer.encode_target(letter):
            yield letter, small if is_known else _unaccented(small)


def _unaccented(letter: str) -> str:
    return unicodedata.normalize("NFD", letter.replace("œ", "oe")).encode("ascii", "ignore").decode()
