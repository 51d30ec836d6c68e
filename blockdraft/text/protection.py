"""Decoding a segment with stand-ins for its spans, and guiding the search if the model loses one."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

from blockdraft.errors import InputError
from blockdraft.text.context import Context
from blockdraft.text.decoding import Outputs, Task
from blockdraft.text.documents import Segment
from blockdraft.text.frames import NO_FRAME
from blockdraft.text.output import Output
from blockdraft.text.prompt import Prompt
from blockdraft.text.sentences import unwrapped
from blockdraft.text.splicing import spliced
from blockdraft.text.stand_ins import Masked
from blockdraft.text.tokenizer import Tokenizer

_BONUSES = (2.0, 5.0)  # A retry that forces spans adds one of these to the logit of a stand-in that is due.
_BAN = -1e9


def decode_protected(context: Context, segment: Segment) -> Task[Outputs]:
    """Return the model's own output, with the spans put back. Only a lost span makes it decode again."""
    is_summary, tried = context.purpose.kind == "summarisation", dict[int, Outputs]()
    for masked, prompt in chain(prompts(context, segment), prompts(context, segment, forces_spans=True)):
        if not (segment.marks or segment.spellings or segment.escape is not str):
            return (yield from context.as_it_is(prompt))
        outputs = yield from context.decode(prompt)
        render = partial(spliced, masked, is_summary=is_summary)
        faults = 0 if is_summary else masked.faults(outputs[0].written)
        tried.setdefault(
            faults, [[_finished(context, masked, prompt, replace(each, render=render))] for each in outputs]
        )
        if not faults:
            break
    return tried[min(tried)]


def prompts(
    context: Context, segment: Segment, frame: str = NO_FRAME, *, forces_spans: bool = False
) -> Iterator[tuple[Masked, Prompt]]:
    """Yield a prompt that leaves the search as it is, and then one that bans a stand-in out of place.

    If it `forces_spans`, yield prompts that also favour the stand-ins that are due.
    """

    def build(masked: Masked) -> Prompt:
        text, prefix = masked.text, context.options.target_prefix
        own = context.with_options(target_prefix=masked.hidden_in(str(prefix))) if prefix else context
        return own.prompt(frame.format(unwrapped(text) if context.options.split_sentences else text))

    if not forces_spans:
        yield (masked := Masked(segment, context.tokenizer)), build(masked)
    if not segment.marks or (forces_spans and not context.has_logits):
        return
    masked = Masked(segment, context.tokenizer, numbers=True)  # A bonus can reach a number's one token.
    try:
        prompt = build(masked)
    except InputError:  # These stand-ins have taken the source over its limit.
        return
    for bonus in _BONUSES if forces_spans else [0.0]:
        guide = _Guide(masked, context.tokenizer, bonus) if context.has_logits else None
        yield masked, replace(prompt, guide=guide)


def _finished(context: Context, masked: Masked, prompt: Prompt, output: Output) -> Output:
    misplaced = [] if context.purpose.kind == "summarisation" else masked.warnings(output.written)
    return replace(output, warnings=context.warnings(prompt, output) + misplaced)


class _Guide:
    """Bans a stand-in that would repeat or break the nesting, and favours those that are due."""

    def __init__(self, masked: Masked, tokenizer: Tokenizer, bonus: float) -> None:
        self._masked, self._tokenizer, self._bonus = masked, tokenizer, bonus
        self._spellings: dict[str, list[list[int]]] = {}

    def __call__(self, history: list[int]) -> list[tuple[int, float]]:
        due, biases = self._masked.due(self._tokenizer.decode(history[1:])), dict[int, float]()
        for stand_in in self._masked.stand_ins:
            for ids in self._spelled(stand_in):
                written = max(
                    size for size in range(len(ids)) if ids[:size] == history[len(history) - size :]
                )
                if stand_in in due:
                    biases.setdefault(ids[written], self._bonus)
                elif written == len(ids) - 1:
                    biases[ids[-1]] = _BAN
        return list(biases.items())

    def _spelled(self, stand_in: str) -> list[list[int]]:
        """Return its ids with and without a space before it, less a first token that is only a space."""
        if stand_in not in self._spellings:
            encoded = (self._tokenizer.encode_target(space + stand_in) for space in ("", " "))
            spellings = (ids if self._tokenizer.decode(ids[:1]) else ids[1:] for ids in encoded)
            self._spellings[stand_in] = [ids for ids in spellings if ids]
        return self._spellings[stand_in]
