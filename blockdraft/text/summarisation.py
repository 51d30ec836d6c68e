"""Summarising a text of any length: one that is over the model's limit is read in parts, and those again."""

import math
from collections.abc import Iterator
from dataclasses import replace

from msgspec.structs import replace as with_rules

from blockdraft.errors import SourceTooLongError
from blockdraft.text.context import Context
from blockdraft.text.decoding import Outputs, Task, together
from blockdraft.text.documents import Segment, find_marks
from blockdraft.text.notices import Notice
from blockdraft.text.protection import decode_protected

_SHRINKAGE = 3  # A part's summary has at most a third of the tokens that a source may have.
_MARGIN = 2  # A part can have a few more tokens after an instruction than alone.


def summarise(context: Context, segment: Segment) -> Task[Outputs]:
    """The caller's lengths, prefix and hypotheses are those of the last summary, which alone is returned."""
    of_parts = context.with_options(
        target_prefix=None, max_new_tokens=None, min_new_tokens=None, num_hypotheses=1, protect=False
    )
    text, warnings = segment.text, list[Notice]()
    while True:
        try:
            marks = find_marks(text) if context.options.protect else []
            outputs = yield from decode_protected(context, Segment(text, marks))
            return [[replace(output, warnings=[*warnings, *output.warnings])] for [output] in outputs]
        except SourceTooLongError as error:
            if context.options.raw:
                raise
            parts = list(_parts(of_parts, text))
            if not warnings:
                how = f"so it was summarised in {len(parts)} parts, and their summaries again"
                warnings.append(Notice("parts", f"The source is over the model's limit, {how}."))
            summaries = yield from together(_summary(of_parts, part) for part in parts)
            if len(joined := " ".join(summaries)) >= len(text):
                raise error
            text = joined


def _summary(context: Context, part: str) -> Task[str]:
    prompt = context.prompt(part)
    limit = min(prompt.rules.max_new_tokens, context.runtime.capabilities.max_source_tokens // _SHRINKAGE)
    rules = with_rules(
        prompt.rules, max_new_tokens=limit, min_new_tokens=min(prompt.rules.min_new_tokens, limit // 2)
    )
    [output] = yield from context.decode(replace(prompt, rules=rules))
    return output.written


def _parts(context: Context, text: str) -> Iterator[str]:
    """Pack whole sentences into as few parts as fit the model, of about the same length."""
    around = len(context.prompt("").source_ids) + _MARGIN
    room = max(context.runtime.capabilities.max_source_tokens - around, 1)
    pieces = [piece for sentence in context.sentences(text) for piece in _fitting(context, sentence, room)]
    total = sum(size for _, size in pieces)
    wanted, parts, used = total / max(math.ceil(total / room), 2), [list[str]()], 0
    for piece, size in pieces:
        if size and used and (used + size > room or used >= wanted):
            parts.append([])
            used = 0
        parts[-1].append(piece)
        used += size
    # Sentences can have more tokens together than apart.
    return (piece for part in parts for piece, _ in _fitting(context, "".join(part).strip(), room))


def _fitting(context: Context, piece: str, room: int) -> Iterator[tuple[str, int]]:
    """Yield a text with the number of its tokens, or if it is too long, its halves."""
    size = 0 if piece == " " else len(context.tokenizer.encode(f" {piece}"))
    if size <= room or len(piece) < 2:
        yield piece, size
        return
    middle = max(piece.rfind(" ", len(piece) // 4, len(piece) // 2), 0) or len(piece) // 2
    yield from _fitting(context, piece[:middle], room)
    yield from _fitting(context, piece[middle:], room)
