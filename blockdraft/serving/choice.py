"""One input's part of a response."""

from bisect import bisect_left
from typing import Any

from blockdraft.runtime.results import Chunk
from blockdraft.runtime.text.spans import spans_of
from blockdraft.runtime.text.tokenizer import Tokenizer
from blockdraft.serving.protocol import in_api_terms


class Choice:
    """Ends at a stop string. Where it ends does not depend on how the text was cut into chunks."""

    def __init__(
        self, index: int, stops: list[str], tokenizer: Tokenizer, *, with_spans: bool = False
    ) -> None:
        self._index, self._stops, self._tokenizer, self._with_spans = index, stops, tokenizer, with_spans
        self._total, self._sent = Chunk("", []), 0
        self.finish_reason: str | None = None
        self.tokens = 0  # once it is finished

    def take(self, chunk: Chunk) -> dict[str, Any] | None:
        """What there is to send. Text that could be the start of a stop string is held back."""
        before = self._total
        self._total = total = Chunk(
            before.text + chunk.text, before.token_ids + chunk.token_ids, None, before.drafted + chunk.drafted
        )
        if found := [
            (at + len(stop), at, stop)
            for stop in self._stops
            if (at := total.text.find(stop, self._sent)) >= 0
        ]:
            _, end, stop = min(found)  # the first to be complete
            self.finish_reason, self.tokens = "stop", self._tokens_through(stop)
        elif chunk.result is not None:
            end, self.finish_reason, self.tokens = (
                len(total.text),
                chunk.result.finish_reason,
                chunk.result.generated_tokens,
            )
        elif (end := len(total.text) - self._partial_stop_length()) <= self._sent:
            return None
        part = {
            "index": self._index,
            "text": total.text[self._sent : end],
            "logprobs": None,
            "finish_reason": self.finish_reason,
        }
        self._sent = end
        if self._with_spans:
            shown = Chunk(total.text[:end], total.token_ids, None, total.drafted)
            part["spans"] = [span._asdict() for span in spans_of(shown, self._tokenizer)]
        if chunk.result is not None and chunk.result.warnings:
            part["warnings"] = list(map(in_api_terms, chunk.result.warnings))
        return part

    def _partial_stop_length(self) -> int:
        text = self._total.text
        return max(
            (size for stop in self._stops for size in range(1, len(stop)) if text.endswith(stop[:size])),
            default=0,
        )

    def _tokens_through(self, stop: str) -> int:
        ids = self._total.token_ids
        return bisect_left(
            range(len(ids)), True, key=lambda count: stop in self._tokenizer.decode(ids[:count])
        )
