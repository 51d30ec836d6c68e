"""Translating one sentence: check each output, and decode it in another way until one can be trusted."""

from contextlib import suppress
from itertools import chain, pairwise

import regex

from blockdraft.errors import InputError, SourceTooLongError
from blockdraft.text import notices
from blockdraft.text.candidates import Candidate, decode_candidate
from blockdraft.text.checks import Fault, agree
from blockdraft.text.context import Context
from blockdraft.text.decoding import Outputs, Task, together
from blockdraft.text.documents import Segment
from blockdraft.text.frames import frames_for
from blockdraft.text.letters import with_unspellable
from blockdraft.text.output import Output
from blockdraft.text.protection import decode_protected

# These are mean log-probabilities of a token. A model is far less sure of what it invents.
_DOUBTFUL, _CLEARLY_SURER = -0.85, 0.25
_CLAUSE_END = regex.compile(r"(?<=[,;:.!?…]|\s[-\u2013—])\s+|(?<=[、\uff0c\uff1b]|\p{Ll}{2}[.!?](?=\p{Lu}))")
_MIN_CLAUSE = 20  # characters


def translate(context: Context, segment: Segment) -> Task[Outputs]:
    """Return a translation that passes every check, or else the source with a warning."""
    if _needs_no_model(segment):
        return _source(context, segment)
    if context.options.protect and _needs_no_model(segment := with_unspellable(segment, context.tokenizer)):
        is_name = segment.text.istitle() or (regex.search("[a-z]", segment.text) and " " not in segment.text)
        return _source(context, segment, None if is_name else Fault.LETTERS)
    if (context.options.min_new_tokens or 0) > len(segment.text) // 4:  # The caller asks it to invent text.
        return (yield from decode_protected(context, segment))
    try:
        whole = yield from _translate_whole(context, segment)
    except SourceTooLongError:
        if len(_clauses(segment)) < 2 and not context.is_document:
            raise
        whole = Fault.SOURCE
    if not isinstance(whole, Fault):
        return whole
    if len(clauses := _clauses(segment)) > 1:
        first = context.with_options(min_new_tokens=None)
        contexts = [first, *[first.with_options(target_prefix=None)] * (len(clauses) - 1)]
        parts = yield from together(map(_translate_clause, contexts, clauses))
        if len(trusted := [part for part in parts if not isinstance(part, Fault)]) == len(parts):
            return [[*chain(*hypothesis)] for hypothesis in zip(*trusted, strict=True)]
    return _source(context, segment, whole)


def _translate_whole(context: Context, segment: Segment) -> Task[Outputs | Fault]:
    """Decode a sentence as it is, then as a quotation, and last with its spans forced into the output."""
    own, fault = yield from decode_candidate(context, segment)
    is_truncated = any(warning.kind == "truncated" for warning in own.prompt.warnings)
    if is_truncated and fault in (Fault.SHORT, Fault.SPAN, Fault.AMOUNT):  # The caller asked for that loss.
        fault = None
    if fault is None and own.confidence > _DOUBTFUL:
        return (yield from own.finished())
    tried = [(own, fault)]
    for frame in () if context.options.target_prefix else frames_for(context.purpose.source_language):
        try:
            tried.append((yield from decode_candidate(context, own.masked.segment, frame)))
        except SourceTooLongError:
            break
        if chosen := _choose(own if fault is None else None, *tried[-1]):
            return (yield from chosen.finished())
    if fault is None:  # It is doubtful, and no quotation has confirmed it.
        return Fault.DOUBT if tried[1:] else (yield from own.finished())
    if fault is Fault.SPAN and own.prompt.guide and own.confidence > _DOUBTFUL:
        forced, forced_fault = yield from decode_candidate(context, own.masked.segment, forces_spans=True)
        if forced_fault is None and forced.confidence > _DOUBTFUL:
            return (yield from forced.finished())
    for candidate, its_fault in tried:
        if (
            its_fault is Fault.SPAN
            and candidate.masked.has_every_word(candidate.text)
            and candidate.confidence > _DOUBTFUL
        ):
            return (yield from candidate.finished())
    return fault


def _choose(doubtful: Candidate | None, quoted: Candidate, fault: Fault | None) -> Candidate | None:
    """The model's own doubtful output stays if the quotation's agrees with it, or is no surer."""
    if doubtful and agree(doubtful.text, quoted.text):
        return doubtful
    if fault is not None:
        return None
    return doubtful if doubtful and quoted.confidence < doubtful.confidence + _CLEARLY_SURER else quoted


def _clauses(segment: Segment) -> list[Segment]:
    """Cut at punctuation that lies outside every pair of tags, into parts that can stand alone."""
    marks, outside, cuts = segment.marks, list(segment.blanked("X", "X")), [0]
    end = 0
    for first, last in sorted(segment.partners().items()):
        if marks[first].start >= end and first < last:
            start, end = marks[first].start, marks[last].end
            outside[start:end] = "X" * (end - start)
    for found in _CLAUSE_END.finditer("".join(outside)):
        if found.start() - cuts[-1] >= _MIN_CLAUSE <= len(outside) - found.end():
            cuts.append(found.end())
    return [segment.part(*ends) for ends in pairwise([*cuts, len(outside)])]


def _translate_clause(context: Context, clause: Segment) -> Task[Outputs | Fault]:
    end = len(clause.text.rstrip())
    if _needs_no_model(clause):
        return _source(context, clause)
    try:
        outputs = yield from _translate_whole(context, clause.part(0, end))
    except SourceTooLongError:
        if not context.is_document:
            raise
        return Fault.SOURCE
    if isinstance(outputs, Fault):
        return outputs
    return [[*own, Output.verbatim(clause.source(end), context.tokenizer)] for own in outputs]


def _needs_no_model(segment: Segment) -> bool:
    """A model would invent something for digits and spans alone."""
    return not any(map(str.isalpha, segment.blanked()))


def _source(context: Context, segment: Segment, fault: Fault | None = None) -> Outputs:
    warnings = [notices.untranslated(segment.text, fault.value)] if fault else []
    with suppress(InputError):  # A missing language or a cut source may be the cause.
        causes = context.prompt(segment.blanked()).warnings if fault else []
        warnings[:0] = (each for each in causes if each.kind in ("options", "truncated"))
    return [[Output.verbatim(segment.source(), context.tokenizer, *warnings)] for _ in context.ranks]
