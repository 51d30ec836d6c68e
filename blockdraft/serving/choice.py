"""One input's part of a response."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from blockdraft.results import Chunk, TokenLogprob
from blockdraft.serving.logprobs import describe
from blockdraft.text.streaming import Span
from blockdraft.text.tokenizer import Tokenizer

# Spans repeat all the text so far, so a long text gets them only when it has grown by this factor.
_ALWAYS_SPANNED, _SPAN_GROWTH = 2000, 1.25


class Choice:
    """Ends at a stop string. Where it ends does not depend on how the text was cut into chunks."""

    def __init__(
        self,
        index: int,
        stops: list[str],
        tokenizer: Tokenizer,
        *,
        spans: Callable[[str], list[Span]] | None = None,
        with_logprobs: bool = False,
        warnings: Callable[[], Iterable[str]] = list,
        tokens_through: Callable[[int], tuple[int, int]] = lambda length: (0, 0),
        is_scored: bool = False,
    ) -> None:
        self._index, self._stops, self._tokenizer = index, stops, tokenizer
        self._warnings = warnings  # These are needed if a stop string ends it before its result.
        self._spans = spans  # If spans are wanted, this splits the text so far.
        self._tokens_through, self._is_scored = tokens_through, is_scored
        self._with_logprobs, self._logprobs = with_logprobs, list[TokenLogprob]()
        self._described = self._described_length = 0  # So many of those, and characters, have been sent.
        self._sent: list[str] = []
        self._pending = ""
        self._length = self._spanned = 0  # characters that have been sent, and that the last spans covered
        self.finish_reason: str | None = None
        self.tokens = 0  # once it is finished

    @property
    def mean_logprob(self) -> float:
        return sum(each.logprob for each in self._logprobs) / max(len(self._logprobs), 1)

    def whole(self) -> dict[str, Any]:
        """Return the fields that a stream's parts each hold a piece of."""
        logprobs = describe(self._logprobs, self._tokenizer) if self._with_logprobs else None
        return {"text": "".join(self._sent), "logprobs": logprobs}

    def take(self, chunk: Chunk) -> dict[str, Any] | None:
        """Return what there is to send. Text that could be the start of a stop string is held back."""
        score = chunk.result and chunk.result.score
        self._logprobs += chunk.logprobs
        self._pending = text = self._pending + chunk.text
        if found := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            through, end = min(found)  # This one is the first to be complete.
            self.finish_reason, (self.tokens, kept) = "stop", self._tokens_through(self._length + through)
            del self._logprobs[kept:]
            score = math.fsum(each.logprob for each in self._logprobs) if self._is_scored else None
        elif result := chunk.result:
            end, self.finish_reason, self.tokens = len(text), result.finish_reason, result.generated_tokens
        elif not (end := len(text) - self._partial_stop_length()):
            return None
        part = {
            "index": self._index,
            "text": text[:end],
            "logprobs": self._new_logprobs() if self._with_logprobs else None,
            "finish_reason": self.finish_reason,
        }
        self._pending = text[end:]
        self._sent.append(text[:end])
        self._length += end
        is_due = self.finish_reason or not _ALWAYS_SPANNED < self._length < _SPAN_GROWTH * self._spanned
        if self._spans and is_due:
            self._spanned = self._length
            part["spans"] = [span._asdict() for span in self._spans("".join(self._sent))]
        if self.finish_reason and (
            warnings := chunk.result.warnings if chunk.result else [*self._warnings()]
        ):
            part["warnings"] = warnings
        if score is not None:
            part["score"] = score
        return part

    def _new_logprobs(self) -> dict[str, list[Any]]:
        start, self._described = self._described, len(self._logprobs)
        before = self._logprobs[start - 1].token if 0 < start <= len(self._logprobs) else None
        described = describe(self._logprobs[start:], self._tokenizer, before, self._described_length)
        self._described_length += sum(map(len, described["tokens"]))
        return described

    def _partial_stop_length(self) -> int:
        sizes = (
            size
            for stop in self._stops
            for size in range(1, len(stop))
            if self._pending.endswith(stop[:size])
        )
        return max(sizes, default=0)
