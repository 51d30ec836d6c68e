"""The answer to one input, while it is being decoded."""

import math
from bisect import bisect_left
from dataclasses import replace
from itertools import chain
from typing import Any

from blockdraft.errors import Message, Spelling, as_flag, worded
from blockdraft.options import Options
from blockdraft.results import Chunk, Result
from blockdraft.runtime.request import Request
from blockdraft.text import notices
from blockdraft.text.decoding import Decoding
from blockdraft.text.joining import Joiner
from blockdraft.text.notices import Notice
from blockdraft.text.output import Attempt
from blockdraft.text.streaming import Span, SpanSplitter, StreamDecoder, cut
from blockdraft.text.tokenizer import Tokenizer


class Answer:
    """A run of parts: segments that are being decoded, and the skeleton, which passes through."""

    def __init__(
        self,
        parts: list[Decoding | str],
        tokenizer: Tokenizer,
        options: Options,
        warnings: list[Notice],
        error: str | Message | None = None,
        *,
        rank: int = 0,
        is_document: bool = False,
    ) -> None:
        self._tokenizer, self._options, self._warnings, self.error = tokenizer, options, warnings, error
        self._own, self.rank = [part for part in parts if isinstance(part, Decoding)], rank
        self._joiner = Joiner(parts, tokenizer, options.max_new_tokens, rank, is_document=is_document)
        self.others: list[Answer] = []  # These are the input's further hypotheses.
        self.is_refused = False  # This is set once `strict` has failed it.
        self.spelling: Spelling = as_flag  # Its messages name options in this way.
        self._sent_outputs = self._sent_text = self._sent_ids = self._sent_logprobs = 0
        self._unsent = Chunk("", [])  # Ids wait here for their text.
        self._stream = StreamDecoder(tokenizer)  # It decodes the first part that has not been sent in full.
        self._splitter, self._split = SpanSplitter(tokenizer), 0  # It splits the part after so many outputs.

    @property
    def decodings(self) -> list[Decoding]:
        return list(dict.fromkeys(decoding for answer in (self, *self.others) for decoding in answer._own))

    @property
    def done(self) -> bool:
        return self._joiner.advance() and all(other.done for other in self.others)

    @property
    def source_tokens(self) -> int:
        return sum(decoding.source_tokens for decoding in self._own)

    def separated(self) -> list["Answer"]:
        """Return an answer for each hypothesis."""
        answers, self.others = [self, *self.others], []
        return answers

    def result(self) -> Result:
        """Return the result of an answer that is done."""
        results = [answer._own_result() for answer in (self, *self.others)]
        failed = next((result for result in results if result.error), None)
        return failed or (replace(results[0], hypotheses=results) if self.others else results[0])

    def warnings(self) -> dict[str, str]:
        """Map each warning about what has been decoded so far to its kind."""
        found = [*chain.from_iterable(output.warnings for output in self._joiner.outputs), *self._warnings]
        if attempt := self._streamed():
            has_gap = self._tokenizer.target_unknown in attempt.request.hypothesis(self.rank).output_ids()
            found += [*attempt.prompt.warnings, *[notices.GAP] * has_gap]
        return {worded(notice.message, self.spelling): notice.kind for notice in found}

    def next_chunk(self) -> Chunk | None:
        """Return what is new since the chunk before, if anything is. The loop may be decoding meanwhile."""
        if self.done:
            result, sent = self.result(), self._sent_ids
            logprobs = [each for output in self._joiner.outputs for each in output.logprobs]
            ids, text = result.token_ids[sent:], result.text[self._sent_text :]
            return Chunk(
                text, ids, result, result.drafted[sent:][: len(ids)], logprobs[self._sent_logprobs :]
            )
        if self._options.strict:  # A later warning would fail the text that has been sent.
            return None
        text, unsent = "", self._unsent
        for output in self._joiner.outputs[self._sent_outputs :]:
            start = len(self._stream.ids)
            unsent.token_ids.extend(output.token_ids[start:])
            unsent.drafted.extend(output.drafted[start : len(output.token_ids)])
            unsent.logprobs.extend(output.logprobs[start:])
            text += output.text[self._stream.length :]
            self._stream, self._sent_outputs = StreamDecoder(self._tokenizer), self._sent_outputs + 1
        if attempt := self._streamed():
            sequence, start = attempt.request.hypothesis(self.rank), len(self._stream.ids)
            room = min(self._joiner.room + len(attempt.prompt.target_prefix), len(sequence.tokens))
            unsent.token_ids.extend(new := sequence.output_ids(start)[: int(room) - start])
            unsent.drafted.extend(sequence.drafted[start : start + len(new)])
            unsent.logprobs.extend(sequence.logprobs[start : start + len(new)])
            text += self._stream.add(new)
        if not text:
            return None
        self._unsent = Chunk("", [])
        self._sent_text += len(text)
        self._sent_ids += len(unsent.token_ids)
        self._sent_logprobs += len(unsent.logprobs)
        return replace(unsent, text=text)

    def tokens_through(self, length: int) -> tuple[int, int]:
        """Count the tokens that spell so many characters of the text so far, and their log-probabilities.

        The counts do not depend on how far decoding has run ahead. The second includes each sentence's EOS.
        """
        tokens = logprobs = 0
        ids = self._stream.ids
        for output in self._joiner.outputs:
            if length <= len(output.text):
                ids = output.token_ids
                break
            length -= len(output.text)
            tokens, logprobs = tokens + len(output.token_ids), logprobs + len(output.logprobs)

        def spelt(count: int) -> int:
            return len(self._tokenizer.decode(ids[:count]).rstrip("\ufffd"))

        count = bisect_left(range(len(ids)), length, key=spelt)
        return tokens + count, logprobs + count

    def spans(self, text: str) -> list[Span]:
        """Split the text of the chunks so far, or a prefix of it, into drafted and verified spans."""
        outputs = self._joiner.outputs
        spans = [span for output in outputs for span in output.spans]
        if attempt := self._streamed():
            if self._split != len(outputs):
                self._splitter, self._split = SpanSplitter(self._tokenizer), len(outputs)
            sequence, start = attempt.request.hypothesis(self.rank), self._splitter.count
            self._splitter.add(sequence.tokens[1 + start :], sequence.drafted[start:])
            spans += self._splitter.spans(text[sum(len(output.text) for output in outputs) :])
        return cut(spans, len(text))

    def _streamed(self) -> Attempt | None:
        """Return the attempt whose tokens follow the outputs so far, if they may be shown as they come."""
        waiting = self._joiner.waiting_for
        return waiting.streamed if waiting and not waiting.done else None

    def _own_result(self) -> Result:
        self._joiner.advance()
        requests = list[Request](dict.fromkeys(each for own in self._joiner.joined for each in own.requests))
        for request in requests:
            if request.exception is not None:
                raise request.exception
        started, warnings = [request for request in requests if request.started_at], self.warnings()
        start = min((request.started_at for request in started), default=0)
        result = Result(
            finish_reason="error",
            verifier_passes=sum(request.verifier_passes for request in requests),
            latency_ms=1000 * (max((request.finished_at for request in started), default=0) - start),
            warnings=list(warnings),
            warning_kinds=list(warnings.values()),
        )
        if error := self.error or next((own.error for own in self._joiner.joined if own.error), None):
            return replace(result, error=worded(error, self.spelling))
        if self._options.strict and warnings:
            self.is_refused = True
            return replace(result, error=notices.refusal(result.warnings[0]).worded(self.spelling))
        outputs = self._joiner.outputs
        written = [output for output in outputs if output.tokens]
        eos_token = written[-1].eos_token if written and self._joiner.room > 0 else None
        drafted = [flag for output in written for flag in output.drafted[: len(output.token_ids)]]
        return replace(
            result,
            text="".join(output.text for output in outputs),
            token_ids=[token for output in written for token in output.token_ids],
            finish_reason="length" if any(each.finish_reason == "length" for each in outputs) else "stop",
            eos_token=eos_token,
            drafted=drafted if eos_token is None else drafted + written[-1].drafted[-1:],
            **(self._scores() if self._own else {}),
        )

    def _scores(self) -> dict[str, Any]:
        """Return the result's score fields. The scores of several sentences are summed."""
        scores, options = dict[str, Any](), self._options
        if options.logprobs:
            logprobs = [each for output in self._joiner.outputs for each in output.logprobs]
            scores["token_logprobs"] = [each.logprob for each in logprobs]
            scores["score"] = math.fsum(scores["token_logprobs"])
            scores["top_logprobs"] = [each.top for each in logprobs] if options.top_logprobs else None
        if options.uses_beams:
            scores["score"] = math.fsum(output.beam_score for output in self._joiner.outputs)
        return scores
