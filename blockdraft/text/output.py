"""What stands in a result for one segment: the model's tokens, and the text that is made from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from blockdraft.results import FinishReason, TokenLogprob
from blockdraft.runtime.request import Request
from blockdraft.text.notices import Notice
from blockdraft.text.prompt import Prompt
from blockdraft.text.streaming import Span, SpanSplitter
from blockdraft.text.tokenizer import Tokenizer

Render = Callable[[list[Span]], list[Span]]  # It turns what the model wrote into what the caller gets.


class Attempt(NamedTuple):
    prompt: Prompt
    request: Request


@dataclass(frozen=True, kw_only=True)
class Output:
    tokenizer: Tokenizer
    render: Render = list
    tokens: list[int] = field(default_factory=list)  # These end with the EOS, if there is one.
    drafted: list[bool] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    eos_token: int | None = None
    finish_reason: FinishReason = "stop"
    beam_score: float = 0.0
    warnings: Sequence[Notice] = ()
    letters: Sequence[str] = ()  # These stand for the unknown tokens, in order.
    uncounted: int = 0  # A caller's limit does not count so many tokens, which are its own target prefix.
    # These are caches. Python 3.11's `cached_property` takes one lock for all threads' outputs.
    _text: list[str] = field(default_factory=list, init=False)
    _spans: list[Span] = field(default_factory=list, init=False)

    @classmethod
    def of(cls, attempt: Attempt, rank: int, tokenizer: Tokenizer) -> "Output":
        sequence = attempt.request.hypothesis(rank)
        return cls(
            tokenizer=tokenizer,
            tokens=sequence.tokens[1:],
            drafted=sequence.drafted,
            logprobs=sequence.logprobs,
            eos_token=sequence.eos_token,
            finish_reason=sequence.finish_reason or "length",
            beam_score=sequence.beam_score,
            uncounted=len(attempt.prompt.target_prefix),
        )

    @classmethod
    def verbatim(cls, text: str, tokenizer: Tokenizer, *warnings: Notice) -> "Output":
        """Return text that passes through."""
        return cls(tokenizer=tokenizer, render=lambda _: [Span(text, None)], warnings=warnings)

    @property
    def token_ids(self) -> list[int]:
        return self.tokens if self.eos_token is None else self.tokens[:-1]

    @property
    def written(self) -> str:
        """Return the model's own text. Its EOS may be an ordinary token."""
        return self.tokenizer.decode(self.tokens, self.letters) if self.tokens else ""

    @property
    def text(self) -> str:
        if not self._text:
            self._text.append("".join(span.text for span in self.render([Span(self.written, False)])))
        return self._text[0]

    @property
    def spans(self) -> list[Span]:
        if not self._spans:
            splitter = SpanSplitter(self.tokenizer)
            splitter.add(self.tokens, self.drafted)
            self._spans.extend(self.render(splitter.spans(self.written)))
        return self._spans

    def between(self, start: int, end: int) -> "Output":
        """Return the output of some of the tokens, and of the EOS if `end` takes it in."""
        return replace(
            self,
            tokens=self.tokens[start:end],
            drafted=self.drafted[start:end],
            logprobs=self.logprobs[start:end],
            eos_token=self.eos_token if end >= len(self.tokens) else None,
        )
