"""Paragraphs, for translators that were trained on single sentences."""

import re

from blockdraft.bundle.manifest import Manifest

# What an input may start with that each of its sentences needs: Marian's language code, or T5's task.
_INSTRUCTION = re.compile(r">>\w+<<\s*|translate \w+ to \w+:\s*", re.IGNORECASE)
_INNER_STOP = re.compile(r"[.!?।؟]\W*\s\W*\w|[。\uff01\uff1f\n]\s*\w")
_TRANSLATORS = ("marian", "m2m_100", "mbart", "fairseq")
_TWO_SHORT_SENTENCES = 200  # characters; translators are trained on such lines too


def has_words(text: str) -> bool:
    return any(map(str.isalnum, text))


def split_instruction(text: str) -> tuple[str, str]:
    found = _INSTRUCTION.match(text)
    return (found[0], text[found.end() :]) if found else ("", text)


def split_sentences(text: str, language: str | None) -> list[str]:
    """Sentences and the space around them, which join to `text`."""
    import sentencex

    # Lines are split first, so that no break can be lost inside a sentence.
    segments = [
        segment
        for line in text.splitlines(keepends=True)
        for segment in sentencex.segment((language or "en")[:2], line)
    ]
    if "".join(segments) != text:
        segments = [text]
    return [part for segment in segments for part in segment.partition(segment.strip() or segment) if part]


def looks_like_paragraph(text: str, manifest: Manifest, language: str | None) -> bool:
    """Only to a model that translates."""
    prompt = (manifest.text.prefix + text[:20]).lower()
    if not (manifest.model.family in _TRANSLATORS or prompt.startswith("translat")) or not _INNER_STOP.search(
        text
    ):
        return False
    count = sum(map(has_words, split_sentences(text, language)))
    return count > 2 or (count == 2 and len(text) > _TWO_SHORT_SENTENCES)
