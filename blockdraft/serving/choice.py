"""One input's part of a response."""

from bisect import bisect_left
from typing import Any

from blockdraft.runtime.results import Chunk
from blockdraft.runtime.text.streaming import SpanSplitter
from blockdraft.runtime.text.tokenizer import Tokenizer


class Choice:
    """Ends at a stop string. Where it ends does not depend on how the text was cut into chunks."""

    def __init__(
        self, index: int, stops: list[str], tokenizer: Tokenizer, *, with_spans: bool = False
    ) -> None:
        self._index, self._stops, self._tokenizer = index, stops, tokenizer
        self._splitter = SpanSplitter(tokenizer) if with_spans else None
        self._ids: list[int] = []
        self._sent: list[str] = []
        self._pending = ""
        self.finish_reason: str | None = None
        self.tokens = 0  # once it is finished

    def take(self, chunk: Chunk) -> dict[str, Any] | None:
        """What there is to send. Text that could be the start of a stop string is held back."""
        self._ids += chunk.token_ids
        self._pending = text = self._pending + chunk.text
        if self._splitter:
            self._splitter.add(chunk.token_ids, chunk.drafted)
        if found := [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            _, end, stop = min(found)  # the first to be complete
            self.finish_reason, self.tokens = "stop", self._tokens_through(stop)
        elif result := chunk.result:
            end, self.finish_reason, self.tokens = len(text), result.finish_reason, result.generated_tokens
        elif not (end := len(text) - self._partial_stop_length()):
            return None
        part = {
            "index": self._index,
            "text": text[:end],
            "logprobs": None,
            "finish_reason": self.finish_reason,
        }
        self._pending = text[end:]
        if self._splitter:
            self._sent.append(text[:end])
            part["spans"] = [span._asdict() for span in self._splitter.spans("".join(self._sent))]
        if chunk.result is not None and chunk.result.warnings:
            part["warnings"] = chunk.result.warnings
        return part

    def _partial_stop_length(self) -> int:
        sizes = (
            size
            for stop in self._stops
            for size in range(1, len(stop))
            if self._pending.endswith(stop[:size])
        )
        return max(sizes, default=0)

    def _tokens_through(self, stop: str) -> int:
        return bisect_left(
            range(len(self._ids)), True, key=lambda count: stop in self._tokenizer.decode(self._ids[:count])
        )
