"""Warnings for text that a model drops. They never change its output."""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from blockdraft.bundle.manifest import Manifest
from blockdraft.errors import Message
from blockdraft.options import Options
from blockdraft.text.documents import find_marks
from blockdraft.text.purposes import purpose_of
from blockdraft.text.sentences import has_words

SEVERAL_SENTENCES = Message(
    "This is a paragraph of several sentences, and translation models may drop some. Use {split_sentences}."
)
SPLIT_SUMMARY = Message(
    "This model summarises, and {split_sentences} makes it summarise each sentence alone. Leave that out."
)

_NAMED, _MAX_SHOWN = 8, 100  # A warning names this many spans, and shows this many characters of each.
_MIN_RATIO = 0.5  # Lengths are compared in tokens, which unlike characters compare across scripts.
_MIN_SOURCE_TOKENS = 8  # below this, the ratio says nothing
_EMPTY = Message(
    "The model's output is empty, or has no word. Rephrase the source, or try {split_sentences}."
)
_FAR_SHORTER = "The translation is far shorter than its source, so the model may have dropped a part."
_SHORT = Message(_FAR_SHORTER + " Try {split_sentences}, or split it by hand.")
_SHORT_SENTENCE = _FAR_SHORTER + " Split the sentence by hand."
_GAP = Message(
    "The output has a gap: the model wrote <unk>, for a character that its vocabulary lacks. "
    "Fill it in by hand, or make the model choose other words with {bad_word} '<unk>'."
)


def expected_spans(manifest: Manifest, text: str, added_tokens: Collection[str]) -> tuple[str, ...]:
    """Return the spans that the output should repeat. A summary has none, since it leaves things out."""
    if purpose_of(manifest, text).kind == "summarisation":
        return ()
    spans = (text[mark.start : mark.end] for mark in find_marks(text))
    return tuple(span for span in spans if span not in added_tokens)


def span_warnings(expected: tuple[str, ...], output: str) -> list[Message]:
    if not expected:
        return []
    lost = [*Counter(expected) - Counter(output[mark.start : mark.end] for mark in find_marks(output))]
    named = ", ".join(repr(span[:_MAX_SHOWN]) for span in lost[:_NAMED]) + " and more" * (len(lost) > _NAMED)
    warning = "The output has lost or changed {named}. Use {protect} to keep such spans."
    return [Message(warning, named=named)] if lost else []


class Output(NamedTuple):
    text: str
    token_ids: list[int]
    finish_reason: str | None


def output_warnings(
    output: Output, unknown: int | None, translated_tokens: int, options: Options
) -> list[str | Message]:
    """Check an output. `translated_tokens` counts a translator's source without its instruction, or is 0."""
    warnings: list[str | Message] = [_GAP] * (unknown in output.token_ids)
    count, is_cut = len(output.token_ids), output.finish_reason == "length" and options.max_new_tokens is None
    is_short = translated_tokens >= max(_MIN_SOURCE_TOKENS, (count + 1) / _MIN_RATIO)
    if (is_cut or output.finish_reason == "stop") and not has_words(output.text):
        warnings.append(_EMPTY)
    elif is_cut and translated_tokens:
        cut = "The translation was cut off after {count} tokens. Raise {max_new_tokens}, or split the source."
        warnings.append(Message(cut, count=count))
    elif output.finish_reason == "stop" and is_short:
        warnings.append(_SHORT_SENTENCE if options.split_sentences else _SHORT)
    return warnings
