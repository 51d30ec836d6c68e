"""Warnings about a result. Each has a kind, which can be counted and logged since it holds no user's text."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from blockdraft.errors import Message
from blockdraft.text.documents import find_marks

Kind = Literal[
    "untranslated",
    "gap",
    "span",
    "unreadable",
    "empty",
    "short",
    "cut",
    "truncated",
    "parts",
    "options",
    "unsure",
    "damaged",
]

_NAMED, _MAX_SHOWN = 8, 100  # A warning names this many things, and shows this many characters of each.


class Notice(NamedTuple):
    kind: Kind
    message: str | Message


SEVERAL_SENTENCES = Notice(
    "options",
    Message(
        "This is a paragraph of several sentences, and a translator may drop some. Use {split_sentences}."
    ),
)
SPLIT_SUMMARY = Notice(
    "options",
    Message("This model summarises, and {split_sentences} makes it summarise each sentence alone. Drop it."),
)
SENTENCES_LEFT_OUT = Notice(
    "cut",
    Message("The output reached {max_new_tokens} before the input's last sentence. Raise it to get all."),
)
GAP = Notice("gap", "The output has a gap, for a character that the model cannot write. Fill it in by hand.")
EMPTY = Notice("empty", "The model's output is empty, or has no word. Rephrase the source.")
SHORT = Notice(
    "short", "The translation is far shorter than its source, so the model may have dropped a part. Check it."
)


def named(texts: Sequence[str]) -> str:
    shown = (text if len(text) <= _MAX_SHOWN else f"{text[:_MAX_SHOWN]}…" for text in texts[:_NAMED])
    return ", ".join(map(repr, shown)) + " and more" * (len(texts) > _NAMED)


def untranslated(sentence: str, cause: str) -> Notice:
    return Notice("untranslated", f"{named([sentence])} is left as it was, since {cause}. Rephrase it.")


def refusal(warning: str) -> Message:
    """Return the error that `strict` makes of a warning."""
    return Message("{warning} With {strict}, that is a failure.", warning=warning)


def lost_spans(expected: tuple[str, ...], output: str) -> list[Notice]:
    """Warn of spans that were not protected, and that the output does not repeat."""
    if not expected:
        return []
    lost = [*Counter(expected) - Counter(output[mark.start : mark.end] for mark in find_marks(output))]
    warning = Message(
        "The output has lost or changed {named}. Use {protect} to keep such spans.", named=named(lost)
    )
    return [Notice("span", warning)] if lost else []
