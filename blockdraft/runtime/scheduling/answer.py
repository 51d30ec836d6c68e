"""The answer to one input, while it is being decoded."""

from blockdraft.runtime.results import Chunk, Result
from blockdraft.runtime.search.sequence import Sequence
from blockdraft.runtime.text.tokenizer import Tokenizer


class Answer:
    """A run of parts: sequences, and text that passes through, such as the space between sentences."""

    def __init__(
        self,
        parts: list[Sequence | str],
        tokenizer: Tokenizer,
        warnings: list[str] | None = None,
        error: str | None = None,
    ) -> None:
        self._parts, self._tokenizer, self._warnings, self._error = parts, tokenizer, warnings or [], error
        self.sequences = [part for part in parts if isinstance(part, Sequence)]
        self._sent_text = self._sent_ids = 0

    @property
    def done(self) -> bool:
        return all(it.finish_reason for it in self.sequences)

    @property
    def source_tokens(self) -> int:
        return sum(len(it.source_ids) for it in self.sequences)

    def cancel(self) -> None:
        for sequence in self.sequences:
            sequence.finish("error", "Cancelled.")

    def result(self) -> Result:
        """Once it is done."""
        sequences = self.sequences
        for sequence in sequences:
            if sequence.drafter_fault is not None:
                raise sequence.drafter_fault
        error = self._error or next((it.error for it in sequences if it.error), None)
        text, ids, drafted = ("", [], []) if error else self._so_far()
        eos_token = sequences[-1].eos_token if sequences and not error else None
        started = [it for it in sequences if it.started_at]
        start = min((it.started_at for it in started), default=0)
        return Result(
            text=text,
            token_ids=ids,
            finish_reason="error"
            if error
            else "length"
            if any(it.finish_reason == "length" for it in sequences)
            else "stop",
            verifier_passes=sum(it.verifier_passes for it in sequences),
            latency_ms=1000 * (max((it.finished_at for it in started), default=0) - start),
            warnings=list(dict.fromkeys([text for it in sequences for text in it.warnings] + self._warnings)),
            error=error,
            eos_token=eos_token,
            drafted=drafted if eos_token is None else drafted + sequences[-1].drafted[-1:],
        )

    def next_chunk(self) -> Chunk | None:
        """What has settled since the chunk before, if anything has. Another thread may be decoding."""
        if result := self.result() if self.done else None:
            text, ids, drafted = result.text, result.token_ids, result.drafted[: len(result.token_ids)]
        else:
            text, ids, drafted = self._so_far()
            if len(text) <= self._sent_text:
                return None
        chunk = Chunk(text[self._sent_text :], ids[self._sent_ids :], result, drafted[self._sent_ids :])
        self._sent_text, self._sent_ids = len(text), len(ids)
        return chunk

    def _so_far(self) -> tuple[str, list[int], list[bool]]:
        text, ids, drafted = "", [], []
        for part in self._parts:
            if isinstance(part, str):
                text += part
                continue
            is_final, own = part.finish_reason in ("stop", "length"), part.output_ids  # read in this order
            text += self._tokenizer.decode(own) if is_final else self._tokenizer.decode_settled(own)
            ids += own
            drafted += part.drafted[: len(own)]
            if not is_final:
                break
        return text, ids, drafted
