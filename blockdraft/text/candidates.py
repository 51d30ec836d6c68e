"""A candidate is one attempt at a sentence's translation, with what the checks make of it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from msgspec.structs import replace as with_rules

from blockdraft.text import notices
from blockdraft.text.amounts import lost_amounts
from blockdraft.text.checks import Fault, Sample, find_fault
from blockdraft.text.context import Context
from blockdraft.text.decoding import Outputs, Task, together
from blockdraft.text.documents import Segment
from blockdraft.text.frames import NO_FRAME, unframed, without_quotes
from blockdraft.text.letters import UNFILLED, restore_letters
from blockdraft.text.output import Output
from blockdraft.text.prompt import Prompt
from blockdraft.text.protection import prompts
from blockdraft.text.splicing import spliced
from blockdraft.text.stand_ins import Masked
from blockdraft.text.streaming import Span

_LOW, _START_TOKENS = -0.55, 3
_MAX_ROUNDS = 3  # Each protects the amounts that the one before has lost.


@dataclass(frozen=True)
class Candidate:
    context: Context
    masked: Masked
    prompt: Prompt
    frame: str
    outputs: list[Output]  # These are the hypotheses, as the model wrote them.

    @property
    def text(self) -> str:
        """Return the best hypothesis with its stand-ins, and without a frame."""
        inner = self._inner(self.outputs[0])
        return self._text(inner) if inner else self.outputs[0].written

    @property
    def confidence(self) -> float:
        """Return the mean log-probability of the best hypothesis's tokens, or 0 if they are not known.

        A model hesitates over which stock phrase to invent, and then knows it by heart. So where the mean is
        low already, a worse start counts in its place.
        """
        output, is_own = self._inner(self.outputs[0]), self.frame == NO_FRAME
        is_forced = is_own and self.prompt.rules.forced_bos is not None  # A language's token is no choice.
        chosen = [each.logprob for each in output.logprobs[is_forced:]] if output else []
        mean = fmean(chosen or [0.0])
        return min(mean, fmean(chosen[:_START_TOKENS]) / 2) if is_own and mean < _LOW else mean

    def fault(self, rank: int = 0) -> Fault | None:
        context, masked, is_framed = self.context, self.masked, self.frame != NO_FRAME
        if (output := self._inner(self.outputs[rank])) is None:
            return Fault.FRAME
        limit, is_whole = context.options.max_new_tokens, output.finish_reason == "stop"
        if not is_whole and (is_framed or limit is None or len(output.tokens) - output.uncounted < limit):
            return Fault.LONG
        text, source = self._text(output), Sample(masked.text, context.tokenizer.encode(masked.text))
        fault = find_fault(source, Sample(text, output.token_ids), context.purpose, is_whole=is_whole)
        if fault and context.options.target_prefix:  # The caller's own words are not judged.
            own = output.token_ids[output.uncounted :]
            fault = find_fault(
                source, Sample(context.tokenizer.decode(own), own), context.purpose, is_whole=False
            )
        if fault or not is_whole:
            return fault
        if masked.faults(text):
            return Fault.SPAN
        return (
            Fault.AMOUNT if lost_amounts(masked.segment.blanked(), masked.without_stand_ins(text)) else None
        )

    def finished(self) -> Task[Outputs]:
        """Return the caller's outputs. The last hypothesis that passes the checks fills in for the others."""
        context, finished = self.context, []
        trusted = [each for rank, each in enumerate(self.outputs) if not rank or not self.fault(rank)]
        for whole in (yield from together(restore_letters(context, self.prompt, each) for each in trusted)):
            output = self._inner(whole) or whole
            warnings = [*self.prompt.warnings, *self.masked.warnings(output.written)]
            warnings += [notices.GAP] * (UNFILLED in output.letters)
            if output.finish_reason == "stop":
                warnings += notices.lost_spans(self.prompt.expected_spans, output.written)
            logprobs = output.logprobs if context.options.logprobs else []
            finished.append([replace(output, logprobs=logprobs, warnings=warnings)])
        return [finished[min(rank, len(finished) - 1)] for rank in context.ranks]

    def _inner(self, output: Output) -> Output | None:
        render = partial(spliced, self.masked)
        return (
            replace(output, render=render)
            if self.frame == NO_FRAME
            else unframed(output, self.masked.text, render)
        )

    def _text(self, output: Output) -> str:
        if self.frame == NO_FRAME:
            return output.written
        return "".join(span.text for span in without_quotes(self.masked.text, [Span(output.written, None)]))


def decode_candidate(
    context: Context, segment: Segment, frame: str = NO_FRAME, *, forces_spans: bool = False
) -> Task[tuple[Candidate, Fault | None]]:
    """Decode a sentence in one frame, and again while all that it has lost is a span or an amount."""
    options = context.options
    # A sample is unlikely by design, and a prefix by the caller's choice.
    knows_confidence = context.has_logits and not (options.samples or options.target_prefix)
    decoding = context.with_options(logprobs=True) if knows_confidence else context
    for _ in range(_MAX_ROUNDS):
        for masked, prompt in _limited_prompts(context, segment, frame, forces_spans):
            candidate = Candidate(context, masked, prompt, frame, (yield from decoding.decode(prompt)))
            if (fault := candidate.fault()) is not Fault.SPAN:
                break
        if fault is not Fault.AMOUNT or not options.protect:
            break
        segment = segment.with_marks(
            lost_amounts(segment.blanked(), masked.without_stand_ins(candidate.text))
        )
    return candidate, fault


def _limited_prompts(
    context: Context, segment: Segment, frame: str, forces_spans: bool
) -> Iterator[tuple[Masked, Prompt]]:
    """The source's length bounds the output's, so that a loop ends soon and a long sentence is not cut."""
    for masked, prompt in prompts(context, segment, frame, forces_spans=forces_spans):
        rules, limit = prompt.rules, len(prompt.target_prefix) + 4 * prompt.text_tokens + 24
        if context.options.max_new_tokens is not None and frame == NO_FRAME:
            limit = rules.max_new_tokens if context.options.uses_beams else min(limit, rules.max_new_tokens)
        elif context.options.uses_beams:  # A lower limit could change which beam wins.
            limit = max(limit, rules.max_new_tokens)
        limit = min(limit, context.runtime.capabilities.max_new_tokens)
        yield masked, replace(prompt, rules=with_rules(rules, max_new_tokens=limit))
