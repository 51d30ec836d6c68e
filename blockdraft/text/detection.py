"""Telling a text's language, with py3langid's naive Bayes model of 97 languages."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import regex
from py3langid.langid import MODEL_FILE, LanguageIdentifier

WORD = regex.compile(r"[\p{L}\p{M}]+")
MIN_BYTES = 12  # A shorter text says too little of its language.
_ALIASES = {"no": "nb", "tl": "fil"}
_MAX_CHARACTERS = 4000  # This keeps the model's counts within their 16 bits.
_CLEAR_LEAD = 0.6


class Guess(NamedTuple):
    """A lead is the best language's log-odds over another, divided by the root of the text's size."""

    language: str
    leads: dict[str, float]
    size: int  # This is in bytes.

    def is_language(self, code: str | None) -> bool:
        return code is not None and self.language == _canonical(code)

    def lead(self, over: str | None = None) -> float:
        """Return the lead over a language, or over the runner-up if the model does not know that one."""
        code = _canonical(over or "")
        return self.leads[code] if code in self.leads else sorted(self.leads.values())[1]


def guess(words: str) -> Guess:
    model, text = _model(), words[:_MAX_CHARACTERS].encode()
    counts = model.instance2fv(text)
    seen = np.flatnonzero(counts)  # The library's own product is dense, and twice as slow.
    logprobs = counts[seen] @ model.nb_ptc[seen] + model.nb_pc
    leads = ((logprobs.max() - logprobs) / max(len(text), 1) ** 0.5).tolist()
    # Two classes may have one code, and then the likelier one counts.
    ranked = sorted(zip(leads, map(_canonical, model.nb_classes), strict=True), reverse=True)
    return Guess(ranked[-1][1], {code: lead for lead, code in ranked}, len(text))


def is_detectable(code: str) -> bool:
    """Text in any other language is taken for one of those that the model knows."""
    return _canonical(code) in map(_canonical, _model().nb_classes)


def detect_language(text: str) -> str | None:
    """Return the ISO 639 code of a text's language, if that is clear."""
    found = guess(" ".join(WORD.findall(regex.sub(r"<[^<>]*>", " ", text))))
    return found.language if found.size >= MIN_BYTES and found.lead() > _CLEAR_LEAD else None


def _canonical(code: str) -> str:
    return _ALIASES.get(code, code)


@cache
def _model() -> Any:
    return LanguageIdentifier.from_pickled_model(MODEL_FILE)
