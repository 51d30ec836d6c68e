"""What an input may start with that tells the model what to do, and that each of its sentences needs."""

import re
from collections.abc import Collection

from blockdraft.bundle.manifest import OTHER, Manifest, Purpose
from blockdraft.bundle.purposes import asked_by

_REQUEST = re.compile(
    r"\W{0,16}(?:translate\b|summari[sz]e\b|(?:translat|summar)\w{1,8}(?= ?:))[^:\n]{0,100}", re.IGNORECASE
)
# These are T5's task, and the tag of a language or style as Marian, MADLAD and M2M100 spell it.
_TASK = re.compile(r"translate (?:from )?\w{1,40} (?:in)?to \w{1,40}(?: \w{1,40})?:", re.IGNORECASE)
_TAG = re.compile(r">>[\w-]{1,40}<<|<2[^\W\d][\w-]{0,40}>|__[a-z]{2,3}(?:[_-][^\W_]{2,8})?__")
# Added tokens that belong to the first sentence: words, placeholders, markup, and a tokenizer's own.
_NOT_A_TAG = re.compile(
    r"[\W_]*|(?:[^\W_]|[-' ])+|%\w|\{\w*\}|</.*|<.*/>|<(?:\w|h\d|extra_id_\d+|pad|unk|mask\w*)>"
)
_GAP = re.compile(r"\s{0,8}")
_MAX_TAGS = 8  # An instruction is repeated for each sentence, so its length is bounded.


def purpose_of(manifest: Manifest, text: str) -> Purpose:
    """Return the purpose for one input to the task in view. Only the start of `text` is read.

    An instruction such as "translate English to German:" counts only if it adds to what the bundle says.
    So a translator of known languages takes "Summarize the report." as a sentence to translate.
    """
    stored = manifest.purpose
    if manifest.text.prefix.strip() or manifest.text.languages or not (found := _REQUEST.match(text)):
        return stored
    asked = asked_by(found[0])
    return asked if asked and stored in (OTHER, Purpose(asked.kind)) else stored


def split_request(text: str) -> tuple[str, str]:
    """Return a request in words, up to its colon or the end of its line, and the rest of the text."""
    found = _REQUEST.match(text)
    end = _after_gap(text, found.end() + 1) if found and text.startswith((":", "\n"), found.end()) else 0
    return text[:end], text[end:]


def split_instruction(text: str, tags: Collection[str] = ()) -> tuple[str, str]:
    """Return the task or tags that start a text, and the rest. `tags` are the checkpoint's added tokens."""
    end, start = 0, _after_gap(text, 0)
    for _ in range(_MAX_TAGS):
        found = _TAG.match(text, start) or _TASK.match(text, start)
        if not (tag := found[0] if found else _added_tag(text, start, tags)):
            break
        end = start = _after_gap(text, start + len(tag))
    return text[:end], text[end:]


def named_task(manifest: Manifest, text: str) -> tuple[str, str] | None:
    """Return the task whose prefix a text starts with, and the rest of the text."""
    start = _after_gap(text, 0)
    for name, task in manifest.tasks.items():
        prefix = task.prefix.strip().lower()
        if prefix.endswith(":") and text[start : start + len(prefix)].lower() == prefix:
            return name, text[_after_gap(text, start + len(prefix)) :]
    return None


def _after_gap(text: str, start: int) -> int:
    gap = _GAP.match(text, start)
    return gap.end() if gap else start


def _added_tag(text: str, start: int, tags: Collection[str]) -> str | None:
    tag = max((tag for tag in tags if text.startswith(tag, start)), key=len, default="")
    following, closing = text[start + len(tag) : start + len(tag) + 1], f"</{tag[1:]}"
    if _NOT_A_TAG.fullmatch(tag) or closing in tags or closing in text:
        return None
    return None if tag[-1].isalnum() and following.isalnum() else tag
