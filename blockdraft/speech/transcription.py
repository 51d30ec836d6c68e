"""One recording from start to end: cut a window, decode it, check it, and move on."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

from blockdraft.engines.rows import Source
from blockdraft.errors import InputError, SourceTooLongError
from blockdraft.options import Options
from blockdraft.results import FinishReason, SpeechSegment, Transcript, TranscriptChunk, Word
from blockdraft.runtime.request import Request
from blockdraft.speech import checks
from blockdraft.speech.audio import RATE, Recording, Samples
from blockdraft.speech.features import POSITION
from blockdraft.speech.pauses import Loudness
from blockdraft.speech.timestamps import Span
from blockdraft.speech.whisper import Attempt, Opening, Task, Whisper, plain, raise_if_failed
from blockdraft.speech.windows import finished_spans, next_window
from blockdraft.speech.words import split_words, token_starts
from blockdraft.text.streaming import StreamDecoder

_CONTEXT = 32  # So many of the last tokens keep the style and spelling from one window to the next.
_TEMPERATURES = (0.2, 0.5, 0.8)


class Transcription:
    def __init__(self, whisper: Whisper, recording: Recording, options: Options, *, live: bool) -> None:
        self._whisper, self._recording, self._options, self._live = whisper, recording, options, live
        self._language = options.language
        self._prompt, self._context = whisper.prompt_ids(options.prompt), list[int]()
        self._segments, self._warnings = list[SpeechSegment](), list[tuple[str, str]]()
        self._languages, self._passes = Counter[str](), 0  # The first counts the tokens in each language.
        self._stream = StreamDecoder(whisper.tokenizer)
        self._finish_reason: FinishReason = "stop"
        self._eos_token: int | None = None

    def run(self) -> Task[None]:
        """Yield chunks, of which the last has the result."""
        started, error = time.perf_counter(), None
        with closing(self._recording):
            try:
                yield from self._as_it_is() if self._options.raw else self._window_by_window()
            except InputError as failure:
                error = failure
        result = self._result(error, time.perf_counter() - started)
        yield replace(self._chunk([]), text=result.text[self._stream.length :], result=result)

    def _as_it_is(self) -> Task[None]:
        whisper, options = self._whisper, self._options
        if len(samples := self._recording.peek(whisper.window + 1)) > whisper.window:
            limit = f"{whisper.window / RATE:g} s"
            raise SourceTooLongError(f"A raw recording may last {limit}. Shorten it, or leave out raw.")
        source = whisper.source(samples)
        language = self._language = self._language or (yield from self._opening(source)).language
        prefix = whisper.prefix(language, options, self._prompt, timestamps=False)
        request = whisper.text_request(source, prefix, options, timestamps=False)
        attempt = yield from self._attempt(request)
        self._finish_reason, self._eos_token = (
            request.finish_reason or "stop",
            request.hypothesis(0).eos_token,
        )
        segments = [self._segment(attempt, Span(slice(None), 0, None), len(samples))]
        yield from self._keep(segments, source, samples, len(samples))

    def _window_by_window(self) -> Task[None]:
        whisper, recording = self._whisper, self._recording
        while len(samples := next_window(recording, whisper.window)):
            loudness = Loudness(samples)
            if loudness.is_silent:
                recording.skip(len(samples))
                yield self._chunk([])
            else:
                yield from self._window(samples, loudness)
        if recording.lost_seconds:
            self._warn("damaged", f"{recording.lost_seconds:.2f} s of the file could not be decoded.")

    def _window(self, samples: Samples, loudness: Loudness) -> Task[None]:
        whisper, source = self._whisper, self._whisper.source(samples)
        opening = yield from self._opening(source)
        if not (yield from self._holds_speech(source, opening)):
            yield from self._keep([], source, samples, len(samples))
            return
        if self._language is None or (not self._options.language and checks.is_sure_of(opening, loudness)):
            self._context = self._context if opening.language == self._language else []
            self._language = opening.language
        attempt = yield from self._best_attempt(source, self._language)
        spans, length = finished_spans(whisper.timestamps.spans(attempt.ids), attempt.is_cut_short, loudness)
        length = min(length * POSITION, len(samples))
        segments = [
            replace(self._segment(attempt, span, length), no_speech_prob=opening.no_speech_prob)
            for span in spans
        ]
        yield from self._keep([each for each in segments if each.text], source, samples, length)

    def _holds_speech(self, source: Source, opening: Opening) -> Task[bool]:
        """In doubt, let the model write a little, with no prompt or language to lead it on."""
        if (verdict := checks.opens_as_speech(opening)) is not None:
            return verdict
        options = replace(plain(self._options), max_new_tokens=checks.TRIAL_TOKENS, logprobs=True)
        request = yield from self._decoded(self._request(source, opening.language, options, []))
        return checks.reads_as_speech(opening, self._whisper.attempt(request))

    def _best_attempt(self, source: Source, language: str) -> Task[Attempt]:
        attempts: list[Attempt] = []
        for options, context in self._searches():
            attempt = yield from self._attempt(self._request(source, language, options, context))
            if checks.is_sound(attempt, attempts):
                return attempt
            attempts.append(attempt)
        self._warn("unsure", f"The model is unsure of the speech from {self._seconds(0):.0f} s on.")
        return max(attempts, key=checks.merit)

    def _searches(self) -> Iterator[tuple[Options, list[int]]]:
        """Yield the caller's search, and then its fallbacks, each with the text that came before."""
        options = replace(self._options, logprobs=True)
        if self._context and len(self._prompt + self._context) <= self._whisper.max_context:
            yield options, self._prompt + self._context
        yield options, self._prompt
        sampled = replace(options, num_beams=1, length_penalty=None, early_stopping=None, beta=1)
        for temperature in _TEMPERATURES:
            yield replace(sampled, temperature=temperature, seed=options.seed or 0), self._prompt

    def _request(self, source: Source, language: str, options: Options, context: list[int]) -> Request:
        prefix = self._whisper.prefix(language, options, context, timestamps=True)
        return self._whisper.text_request(source, prefix, options, timestamps=True)

    def _keep(
        self, segments: list[SpeechSegment], source: Source, samples: Samples, length: int
    ) -> Task[None]:
        """Make the segments final, and move on by `length` samples."""
        ids = [token for segment in segments for token in self._whisper.text_ids(segment.token_ids)]
        if self._options.word_timestamps:
            segments = yield from self._with_words(segments, ids, source, samples[:length])
        if ids and self._language:
            self._languages[self._language] += len(ids)
        self._context = ids[-_CONTEXT:] if _CONTEXT else []
        self._segments += segments
        self._recording.skip(length)
        yield self._chunk(segments)

    def _with_words(
        self, segments: list[SpeechSegment], ids: list[int], source: Source, samples: Samples
    ) -> Task[list[SpeechSegment]]:
        if not ids:
            return [replace(segment, words=[]) for segment in segments]
        whisper, loudness = self._whisper, Loudness(samples)
        prefix = whisper.prefix(self._language or "en", self._options, [], timestamps=False)
        request = yield from self._decoded(whisper.alignment_request(source, prefix, ids, self._options))
        starts = token_starts(whisper.alignment(request, prefix)[:, : len(loudness.levels)])
        starts += [len(loudness.levels)] * (len(ids) + 1 - len(starts))  # The decoder may have been full.
        timed = []
        for segment in segments:
            own, words = whisper.text_ids(segment.token_ids), []
            for text, first, last in split_words(own, whisper.tokenizer, self._language):
                start, end = loudness.trimmed(starts[first], starts[last])
                words.append(
                    Word(
                        self._seconds(start * POSITION),
                        self._seconds(min(end * POSITION, len(samples))),
                        text,
                    )
                )
            starts = starts[len(own) :]
            first_word, last_word = (words[0], words[-1]) if words else (segment, segment)
            timed.append(replace(segment, words=words, start=first_word.start, end=last_word.end))
        return timed

    def _opening(self, source: Source) -> Task[Opening]:
        request = yield from self._decoded(self._whisper.opening_request(source, self._options))
        return self._whisper.opening(request)

    def _attempt(self, request: Request) -> Task[Attempt]:
        return self._whisper.attempt((yield from self._decoded(request, shown=self._live)))

    def _decoded(self, request: Request, *, shown: bool = False) -> Task[Request]:
        try:
            while request.finish_reason is None:
                yield request
                if shown and (attempt := self._whisper.attempt(request)).text:
                    tentative = self._segment(attempt, Span(slice(None), 0, 0), 0)
                    yield replace(self._chunk([]), tentative=tentative)
        finally:
            request.cancel()  # If it is unfinished, its caller has left.
        self._passes += request.verifier_passes
        raise_if_failed(request)
        return request

    def _segment(self, attempt: Attempt, span: Span, length: int) -> SpeechSegment:
        """`length` is the samples that the window covers."""
        ids = attempt.ids[span.tokens]
        return SpeechSegment(
            start=self._seconds(min(span.start * POSITION, length)),
            end=self._seconds(length if span.end is None else min(span.end * POSITION, length)),
            text=self._whisper.tokenizer.decode(self._whisper.text_ids(ids)),
            token_ids=ids,
            drafted=attempt.drafted[span.tokens],
            avg_logprob=attempt.avg_logprob,
            compression_ratio=attempt.compression_ratio,
            temperature=attempt.temperature,
        )

    def _seconds(self, offset: int) -> float:
        return round((self._recording.position + offset) / RATE, 3)

    def _warn(self, kind: str, message: str) -> None:
        self._warnings.append((kind, message))

    def _chunk(self, segments: list[SpeechSegment]) -> TranscriptChunk:
        text = self._stream.add(
            self._whisper.text_ids([token for each in segments for token in each.token_ids])
        )
        return TranscriptChunk(text, segments, self._seconds(0), self._recording.seconds)

    def _result(self, failure: InputError | None, seconds: float) -> Transcript:
        ids = [token for segment in self._segments for token in segment.token_ids]
        error = None if failure is None else str(failure)
        if self._options.strict and self._warnings:
            error = error or self._warnings[0][1]
        return Transcript(
            text=self._whisper.tokenizer.decode(self._whisper.text_ids(ids)),
            token_ids=ids,
            finish_reason="error" if error else self._finish_reason,
            verifier_passes=self._passes,
            latency_ms=1000 * seconds,
            warnings=[message for _, message in self._warnings],
            warning_kinds=[kind for kind, _ in self._warnings],
            error=error,
            error_kind="too_long" if isinstance(failure, SourceTooLongError) else None,
            eos_token=self._eos_token,
            drafted=[flag for segment in self._segments for flag in segment.drafted],
            language=max(self._languages, key=self._languages.__getitem__, default=self._language),
            duration=self._seconds(0),
            segments=self._segments,
        )
