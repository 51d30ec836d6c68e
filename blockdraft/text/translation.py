"""Translating one sentence: check each output, and decode it in another way until one can be trusted."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise

import regex
from msgspec.structs import replace as with_rules

from blockdraft.errors import InputError, SourceTooLongError
from blockdraft.text import notices
from blockdraft.text.amounts import lost_amounts
from blockdraft.text.checks import Fault, Sample, find_fault
from blockdraft.text.context import Context
from blockdraft.text.decoding import Outputs, Task, together
from blockdraft.text.documents import Segment
from blockdraft.text.letters import UNFILLED, restore_letters, with_unspellable
from blockdraft.text.output import Output, Render
from blockdraft.text.prompt import Prompt
from blockdraft.text.protection import decode_protected, prompts
from blockdraft.text.splicing import spliced
from blockdraft.text.stand_ins import Masked
from blockdraft.text.streaming import Span, cut

_AS_IT_IS = "{}"
# Models learnt from misaligned reviews to invent text for some sentences, but from news to translate quotes.
_FRAMES = {"en": ('He said: "{}"', 'The minister said: "{}"')}
_NEUTRAL_FRAME = 'Anna: "{}"'
_FRAME_START = regex.compile(r"""[^:\uff1a]{0,40}[:\uff1a]\s*["“„«「]\s*""")
_FRAME_END = regex.compile(r"""\s*["“”»」](?P<stop>[.。]?)\s*\Z""", regex.REVERSE)
_CLAUSE_END = regex.compile(r"(?<=[,;:.!?…]|\s[-\u2013—])\s+|(?<=[、\uff0c\uff1b]|\p{Ll}{2}[.!?](?=\p{Lu}))")
_MIN_CLAUSE = 20  # characters


def translate(context: Context, segment: Segment) -> Task[Outputs]:
    """Return a translation that passes every check, or else the source with a warning."""
    if _needs_no_model(segment):
        return _source(context, segment, None)
    if context.options.protect and _needs_no_model(segment := with_unspellable(segment, context.tokenizer)):
        is_name = segment.text.istitle() or (regex.search("[a-z]", segment.text) and " " not in segment.text)
        return _source(context, segment, None if is_name else "the model's vocabulary lacks its letters")
    if (context.options.min_new_tokens or 0) > len(segment.text) // 4:  # The caller asks it to invent text.
        return (yield from decode_protected(context, segment))
    clauses = _clauses(segment)
    try:
        whole = yield from _first_trusted(context, segment)
    except SourceTooLongError:
        if len(clauses) < 2:
            raise
        whole = Fault.SHORT
    if not isinstance(whole, Fault):
        return whole
    if len(clauses) > 1:
        later = context.with_options(target_prefix=None, min_new_tokens=None)
        first = context.with_options(min_new_tokens=None)
        tasks = (_clause(later if index else first, clause) for index, clause in enumerate(clauses))
        parts = yield from together(tasks)
        if len(trusted := [part for part in parts if not isinstance(part, Fault)]) == len(parts):
            return [[*chain(*hypothesis)] for hypothesis in zip(*trusted, strict=True)]
    return _source(context, segment, whole.value)


def _first_trusted(context: Context, segment: Segment) -> Task[Outputs | Fault]:
    """Decode a sentence as it is, and then as a quotation. If all attempts fail, return the first's fault."""
    faults, without_tags = list[Fault](), list[Task[Outputs]]()
    frames = [_AS_IT_IS]
    if not context.options.target_prefix:
        frames += _FRAMES.get(context.purpose.source_language or "", [_NEUTRAL_FRAME])
    for frame in frames:
        ways = _prompts(context, segment, frame)
        while way := next(ways, None):
            masked, prompt = way
            outputs = yield from context.decode(prompt)
            judge = partial(_fault, context, masked, frame != _AS_IT_IS)
            if (fault := judge(outputs[0])) is None:
                trusted = [each for each in outputs if each is outputs[0] or judge(each) is None]
                return (yield from _finished(context, masked, prompt, frame, trusted))
            faults.append(fault)
            if fault is Fault.AMOUNT and context.options.protect:
                lost = lost_amounts(segment.blanked(), masked.without_stand_ins(outputs[0].written))
                if faults.count(fault) <= len(_FRAMES["en"]):
                    segment = segment.with_marks(lost)
                    ways = _prompts(context, segment, frame)
                    continue
            if fault is not Fault.SPAN:  # Guiding would only force stand-ins into invented text.
                break
            if masked.has_every_word(outputs[0].written):
                without_tags.append(_finished(context, masked, prompt, frame, outputs[:1]))
    return (yield from without_tags[0]) if without_tags else faults[0]


def _prompts(context: Context, segment: Segment, frame: str) -> Iterator[tuple[Masked, Prompt]]:
    """The source's length bounds the output's, so a loop ends soon and a long sentence is not cut."""
    try:
        for masked, prompt in prompts(context, segment, frame):
            rules, limit = prompt.rules, len(prompt.target_prefix) + 4 * prompt.text_tokens + 24
            if context.options.max_new_tokens is not None and frame == _AS_IT_IS:
                limit = min(limit, rules.max_new_tokens)
            elif context.options.uses_beams:  # A lower limit could change which beam wins.
                limit = max(limit, rules.max_new_tokens)
            limit = min(limit, context.runtime.capabilities.max_new_tokens)
            yield masked, replace(prompt, rules=with_rules(rules, max_new_tokens=limit))
    except InputError:
        if frame == _AS_IT_IS:
            raise


def _fault(context: Context, masked: Masked, is_framed: bool, output: Output) -> Fault | None:
    limit, is_whole = context.options.max_new_tokens, output.finish_reason == "stop"
    if not is_whole and (is_framed or limit is None or len(output.tokens) - output.uncounted < limit):
        return Fault.LONG
    text, tokenizer = output.written, context.tokenizer
    if is_framed:
        if not _FRAME_START.match(text):
            return Fault.LANGUAGE
        text = "".join(span.text for span in _unframed(list, masked, [Span(text, None)]))
    source = Sample(" ".join(masked.text.split()), tokenizer.encode(masked.text))
    written = Sample(text, tokenizer.encode_target(text) if is_framed else output.token_ids)
    fault = find_fault(source, written, context.purpose, is_whole=is_whole)
    if fault is Fault.LONG and output.uncounted:  # The caller's prefix may say more than the source does.
        own = output.token_ids[output.uncounted :]
        fault = find_fault(source, Sample(tokenizer.decode(own), own), context.purpose, is_whole=False)
    if fault or not is_whole:
        return fault
    if masked.faults(text):
        return Fault.SPAN
    return Fault.AMOUNT if lost_amounts(masked.segment.blanked(), masked.without_stand_ins(text)) else None


def _finished(
    context: Context, masked: Masked, prompt: Prompt, frame: str, outputs: list[Output]
) -> Task[Outputs]:
    """Make the caller's text from trusted outputs. The last of them fills in for the other hypotheses."""
    finished = []
    for output in (yield from together(restore_letters(context, prompt, each) for each in outputs)):
        render: Render = partial(spliced, masked)
        if frame != _AS_IT_IS:
            output, render = _without_opening(output), partial(_unframed, render, masked)
        warnings = [
            *prompt.warnings,
            *masked.warnings(output.written),
            *[notices.GAP] * (UNFILLED in output.letters),
        ]
        if output.finish_reason == "stop":
            warnings += notices.lost_spans(prompt.expected_spans, output.written)
        finished.append([replace(output, render=render, warnings=warnings)])
    return [finished[min(rank, len(finished) - 1)] for rank in context.ranks]


def _without_opening(output: Output) -> Output:
    """Drop the tokens that translate a frame, up to its colon."""
    decode, tokens = output.tokenizer.decode, output.tokens
    start = bisect_left(
        range(len(tokens)), True, key=lambda count: bool({*":\uff1a"} & {*decode(tokens[:count])})
    )
    return output.between(start, len(tokens))


def _unframed(render: Render, masked: Masked, written: list[Span]) -> list[Span]:
    """Drop what is left of a frame. A stop that follows its closing quote may be the sentence's own."""
    text = "".join(span.text for span in written)
    opening = _FRAME_START.match(text) or regex.match(r"""["“„«「]?\s*""", text)
    start = opening.end() if opening else 0
    if (closing := _FRAME_END.search(text, start)) is None:
        return render(cut(written, len(text), start))
    has_stop = text[closing.start() - 1].isalnum() and not masked.text[-1].isalnum()
    stop = cut(written, closing.end("stop"), closing.start("stop")) if has_stop else []
    return render(cut(written, closing.start(), start) + stop)


def _clauses(segment: Segment) -> list[Segment]:
    """Cut at punctuation that lies outside every pair of tags, into parts that can stand alone."""
    text, cuts = segment.blanked("X", "X"), [0]
    pairs = [
        (segment.marks[first].start, segment.marks[last].end) for first, last in segment.partners().items()
    ]
    for end in _CLAUSE_END.finditer(text):
        is_long = end.start() - cuts[-1] >= _MIN_CLAUSE <= len(text) - end.end()
        if is_long and not any(start < end.end() < stop for start, stop in pairs):
            cuts.append(end.end())
    return [segment.part(*ends) for ends in pairwise([*cuts, len(text)])]


def _clause(context: Context, clause: Segment) -> Task[Outputs | Fault]:
    end = len(clause.text.rstrip())
    if _needs_no_model(clause):
        return _source(context, clause, None)
    if isinstance(outputs := (yield from _first_trusted(context, clause.part(0, end))), Fault):
        return outputs
    return [[*own, Output.verbatim(clause.source(end), context.tokenizer)] for own in outputs]


def _needs_no_model(segment: Segment) -> bool:
    """A model would invent something for digits and spans alone."""
    return not any(map(str.isalpha, segment.blanked()))


def _source(context: Context, segment: Segment, cause: str | None) -> Outputs:
    warnings = [notices.untranslated(segment.text, cause)] if cause else []
    return [[Output.verbatim(segment.source(), context.tokenizer, *warnings)] for _ in context.ranks]
