"""The answer to one input, while it is being decoded."""

import math
from dataclasses import replace
from itertools import chain
from typing import Any

from blockdraft.errors import Message, Spelling, as_flag, worded
from blockdraft.results import Chunk, Result, TokenLogprob
from blockdraft.runtime.scheduling.request import Request
from blockdraft.runtime.search.sequence import Sequence
from blockdraft.text.checks import Output, output_warnings, span_warnings
from blockdraft.text.streaming import Span, SpanSplitter, StreamDecoder, cut
from blockdraft.text.tokenizer import Tokenizer


class Answer:
    """A run of parts: requests, and text that passes through, such as the space between sentences."""

    def __init__(
        self,
        parts: list[Request | str],
        tokenizer: Tokenizer,
        warnings: list[Message] | None = None,
        error: str | Message | None = None,
        *,
        rank: int = 0,
    ) -> None:
        self._parts, self._tokenizer, self._warnings, self._error = parts, tokenizer, warnings or [], error
        self._own, self.rank = [part for part in parts if isinstance(part, Request)], rank
        self.others: list[Answer] = []  # the input's further hypotheses
        self.spelling: Spelling = as_flag  # of the options that its messages name
        self._finished = 0  # leading requests
        self._sent_parts = self._sent_text = self._sent_ids = self._sent_logprobs = 0
        self._unsent = Chunk("", [])  # ids wait for their text
        self._stream = StreamDecoder(tokenizer)  # of the first part that has not been sent in full
        self._splitter = SpanSplitter(tokenizer)  # of the first part that `_spans` does not cover
        self._spans: list[list[Span]] = []  # of each leading part that is finished

    @property
    def requests(self) -> list[Request]:
        return list(dict.fromkeys(request for answer in (self, *self.others) for request in answer._own))

    @property
    def done(self) -> bool:
        finished = self._finished
        while finished < len(self._own) and self._own[finished].finish_reason:
            self._finished = finished = finished + 1
        return finished == len(self._own) and all(other.done for other in self.others)

    @property
    def source_tokens(self) -> int:
        return sum(request.source_length for request in self._own)

    def separated(self) -> list["Answer"]:
        """An answer for each hypothesis."""
        answers, self.others = [self, *self.others], []
        return answers

    def cancel(self) -> None:
        for request in self.requests:
            request.finish("error", "Cancelled.")

    def result(self) -> Result:
        """Once it is done."""
        results = [answer._own_result() for answer in (self, *self.others)]
        failed = next((result for result in results if result.error), None)
        return failed or (replace(results[0], hypotheses=results) if self.others else results[0])

    def warnings(self) -> list[str]:
        """About the sources, and about what has been decoded so far."""
        warnings = [*(warning for request in self._own for warning in request.warnings), *self._warnings]
        for request, sequence in zip(self._own, self._sequences(), strict=True):
            if len(request.prompt.target_prefix) == sequence.rules.max_new_tokens:  # the caller's, to score
                continue
            text = self._tokenizer.decode(sequence.tokens[1:])
            output = Output(text, sequence.output_ids(), sequence.finish_reason)
            unknown, translated = self._tokenizer.target_unknown, request.prompt.translated_tokens
            warnings += output_warnings(output, unknown, translated, request.options)
            if request.prompt.masked and request.finish_reason in ("stop", "length"):
                warnings += request.prompt.masked.warnings(text)
            elif sequence.finish_reason == "stop":
                warnings += span_warnings(request.prompt.expected_spans, text)
        return list(dict.fromkeys(worded(warning, self.spelling) for warning in warnings))

    def next_chunk(self) -> Chunk | None:
        """What is new since the chunk before, if anything is. Another thread may be decoding."""
        if self.done:
            result, sent = self.result(), self._sent_ids
            ids, logprobs = result.token_ids[sent:], self._logprobs()[self._sent_logprobs :]
            return Chunk(
                result.text[self._sent_text :], ids, result, result.drafted[sent:][: len(ids)], logprobs
            )
        text, unsent = "", self._unsent
        while self._sent_parts < len(self._parts):
            if isinstance(part := self._parts[self._sent_parts], str):
                text += part
            else:
                is_final, start = part.finish_reason in ("stop", "length"), len(self._stream.ids)
                if part.prompt.masked and not is_final:  # it may yet be decoded again
                    break
                sequence = part.hypothesis(self.rank)  # read after `finish_reason`
                unsent.token_ids.extend(new := sequence.output_ids(start))
                unsent.drafted.extend(sequence.drafted[start : start + len(new)])
                unsent.logprobs.extend(sequence.logprobs[start : None if is_final else start + len(new)])
                if not is_final:
                    text += self._stream.add(new)
                    break
                text += self._text(part)[self._stream.length :]
                self._stream = StreamDecoder(self._tokenizer)
            self._sent_parts += 1
        if not text:
            return None
        self._unsent = Chunk("", [])
        self._sent_text += len(text)
        self._sent_ids += len(unsent.token_ids)
        self._sent_logprobs += len(unsent.logprobs)
        return replace(unsent, text=text)

    def spans(self, text: str) -> list[Span]:
        """By who chose them. They join to `text`, which is that of the chunks so far or a prefix of it."""
        unfinished: list[Span] = []
        for part in self._parts[len(self._spans) :]:
            if isinstance(part, str):
                self._spans.append([Span(part, None)])
                continue
            is_final, sequence = part.finish_reason is not None, part.hypothesis(self.rank)
            if part.prompt.masked and not is_final:
                break
            start, ids = self._splitter.count, sequence.tokens[1:]
            self._splitter.add(ids[start:], sequence.drafted[start:])
            if not is_final:
                unfinished = self._splitter.spans(text[sum(len(span.text) for span in chain(*self._spans)) :])
                break
            spans = self._splitter.spans(self._tokenizer.decode(ids))
            self._spans.append(part.prompt.masked.restored(spans) if part.prompt.masked else spans)
            self._splitter = SpanSplitter(self._tokenizer)
        return cut(chain(*self._spans, unfinished), len(text))

    def _text(self, request: Request) -> str:
        """Of one that is finished. Its EOS may be an ordinary token."""
        text, masked = self._tokenizer.decode(request.hypothesis(self.rank).tokens[1:]), request.prompt.masked
        return "".join(span.text for span in masked.restored([Span(text, None)])) if masked else text

    def _sequences(self) -> list[Sequence]:
        return [request.hypothesis(self.rank) for request in self._own]

    def _logprobs(self) -> list[TokenLogprob]:
        return [logprob for sequence in self._sequences() for logprob in sequence.logprobs]

    def _own_result(self) -> Result:
        for request in self._own:
            if request.sequence.drafter_error is not None:
                raise request.sequence.drafter_error
        started = [request for request in self._own if request.started_at]
        start = min((request.started_at for request in started), default=0)
        result = Result(
            finish_reason="error",
            verifier_passes=sum(request.verifier_passes for request in self._own),
            latency_ms=1000 * (max((request.finished_at for request in started), default=0) - start),
            warnings=self.warnings(),
        )
        if error := self._error or next((request.error for request in self._own if request.error), None):
            return replace(result, error=worded(error, self.spelling))
        sequences = self._sequences()
        outputs = [sequence.output_ids() for sequence in sequences]
        drafted = [
            flag for seq, ids in zip(sequences, outputs, strict=True) for flag in seq.drafted[: len(ids)]
        ]
        eos_token = sequences[-1].eos_token if sequences else None
        return replace(
            result,
            text="".join(part if isinstance(part, str) else self._text(part) for part in self._parts),
            token_ids=[token for ids in outputs for token in ids],
            finish_reason="length" if any(seq.finish_reason == "length" for seq in sequences) else "stop",
            eos_token=eos_token,
            drafted=drafted if eos_token is None else drafted + sequences[-1].drafted[-1:],
            **self._scores(sequences),
        )

    def _scores(self, sequences: list[Sequence]) -> dict[str, Any]:
        """Those of several sentences are summed."""
        scores: dict[str, Any] = {}
        if sequences and sequences[0].options.logprobs:
            logprobs = self._logprobs()
            scores["token_logprobs"] = [each.logprob for each in logprobs]
            scores["score"] = math.fsum(scores["token_logprobs"])
            scores["top_logprobs"] = (
                [each.top for each in logprobs] if sequences[0].options.top_logprobs else None
            )
        if sequences and sequences[0].options.uses_beams:
            scores["score"] = math.fsum(sequence.beam_score for sequence in sequences)
        return scores
