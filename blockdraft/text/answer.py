"""The answer to one input, while it is being decoded."""

import math
from dataclasses import replace
from itertools import chain
from typing import Any

from blockdraft.errors import Message, Spelling, as_flag, worded
from blockdraft.options import Options
from blockdraft.results import Chunk, Result, TokenLogprob
from blockdraft.runtime.search.sequence import Sequence
from blockdraft.text.checks import Output, output_warnings, span_warnings
from blockdraft.text.decoding import Decoding
from blockdraft.text.streaming import Span, SpanSplitter, StreamDecoder, cut
from blockdraft.text.tokenizer import Tokenizer


class Answer:
    """A run of parts: segments that are being decoded, and the skeleton, which passes through."""

    def __init__(
        self,
        parts: list[Decoding | str],
        tokenizer: Tokenizer,
        options: Options,
        warnings: list[Message],
        error: str | Message | None = None,
        *,
        rank: int = 0,
    ) -> None:
        self._parts, self._tokenizer, self._options = parts, tokenizer, options
        self._warnings, self._error, self.rank = warnings, error, rank
        self._own = [part for part in parts if isinstance(part, Decoding)]
        self.others: list[Answer] = []  # These are the input's further hypotheses.
        self.spelling: Spelling = as_flag  # Its messages name options in this way.
        self._finished = 0  # So many leading segments are done.
        self._sent_parts = self._sent_text = self._sent_ids = self._sent_logprobs = 0
        self._unsent = Chunk("", [])  # Ids wait here for their text.
        self._stream = StreamDecoder(tokenizer)  # It decodes the first part that has not been sent in full.
        self._splitter = SpanSplitter(tokenizer)  # It splits the first part that `_spans` does not cover.
        self._spans: list[list[Span]] = []  # Each leading part that is finished has a list.

    @property
    def decodings(self) -> list[Decoding]:
        return list(dict.fromkeys(decoding for answer in (self, *self.others) for decoding in answer._own))

    @property
    def done(self) -> bool:
        while self._finished < len(self._own) and self._own[self._finished].done:
            self._finished += 1
        return self._finished == len(self._own) and all(other.done for other in self.others)

    @property
    def source_tokens(self) -> int:
        return sum(decoding.request.source.length for decoding in self._own)

    def separated(self) -> list["Answer"]:
        """Return an answer for each hypothesis."""
        answers, self.others = [self, *self.others], []
        return answers

    def result(self) -> Result:
        """Return the result of an answer that is done."""
        results = [answer._own_result() for answer in (self, *self.others)]
        failed = next((result for result in results if result.error), None)
        return failed or (replace(results[0], hypotheses=results) if self.others else results[0])

    def warnings(self) -> list[str]:
        """Return the warnings about the sources, and about what has been decoded so far."""
        warnings = [*(warning for each in self._own for warning in each.prompt.warnings), *self._warnings]
        for decoding, sequence in zip(self._own, self._sequences(), strict=True):
            prompt, is_final = decoding.prompt, _is_final(decoding)
            if is_final and sequence.eos_token is None and sequence.rules.is_cut_short:
                warnings.append(f"The output stopped at this model's last position, {sequence.generated}.")
            if len(prompt.target_prefix) == sequence.rules.max_new_tokens:  # The caller gave it, to score.
                continue
            text = self._tokenizer.decode(sequence.tokens[1:])
            output = Output(text, sequence.output_ids(), sequence.finish_reason)
            unknown = self._tokenizer.target_unknown
            warnings += output_warnings(output, unknown, prompt.translated_tokens, self._options)
            if prompt.masked and is_final:
                warnings += prompt.masked.warnings(text)
            elif sequence.finish_reason == "stop":
                warnings += span_warnings(prompt.expected_spans, text)
        return list(dict.fromkeys(worded(warning, self.spelling) for warning in warnings))

    def next_chunk(self) -> Chunk | None:
        """Return what is new since the chunk before, if anything is. The loop may be decoding meanwhile."""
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
                is_final, start = _is_final(part), len(self._stream.ids)
                if part.prompt.masked and not is_final:  # It may yet be decoded again.
                    break
                sequence = part.request.hypothesis(self.rank)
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
        """Split the text of the chunks so far, or a prefix of it, into drafted and verified spans."""
        unfinished: list[Span] = []
        for part in self._parts[len(self._spans) :]:
            if isinstance(part, str):
                self._spans.append([Span(part, None)])
                continue
            is_final, sequence = part.done, part.request.hypothesis(self.rank)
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

    def _text(self, decoding: Decoding) -> str:
        """Return the text of a finished segment. Its EOS may be an ordinary token."""
        text = self._tokenizer.decode(decoding.request.hypothesis(self.rank).tokens[1:])
        masked = decoding.prompt.masked
        return "".join(span.text for span in masked.restored([Span(text, None)])) if masked else text

    def _sequences(self) -> list[Sequence]:
        return [decoding.request.hypothesis(self.rank) for decoding in self._own]

    def _logprobs(self) -> list[TokenLogprob]:
        return [logprob for sequence in self._sequences() for logprob in sequence.logprobs]

    def _own_result(self) -> Result:
        requests = [request for decoding in self._own for request in decoding.requests]
        for request in requests:
            if request.exception is not None:
                raise request.exception
        started = [request for request in requests if request.started_at]
        start = min((request.started_at for request in started), default=0)
        result = Result(
            finish_reason="error",
            verifier_passes=sum(request.verifier_passes for request in requests),
            latency_ms=1000 * (max((request.finished_at for request in started), default=0) - start),
            warnings=self.warnings(),
        )
        if error := self._error or next((request.error for request in requests if request.error), None):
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
        """Return the result's score fields. The scores of several sentences are summed."""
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


def _is_final(decoding: Decoding) -> bool:
    return decoding.done and decoding.request.error is None
