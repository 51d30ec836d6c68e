"""One recording from start to end: cut a window, decode it, keep what is finished, and move on."""

import time
from collections import Counter
from contextlib import closing
from dataclasses import replace

from blockdraft.errors import InputError, SourceTooLongError
from blockdraft.options import Options
from blockdraft.results import SpeechSegment, Transcript, TranscriptChunk, Word
from blockdraft.speech import checks
from blockdraft.speech.audio import RATE, Recording
from blockdraft.speech.features import POSITION
from blockdraft.speech.pauses import Loudness
from blockdraft.speech.timestamps import Span
from blockdraft.speech.whisper import AUTO, Attempt, Task, Whisper
from blockdraft.speech.window_decoder import WindowDecoder
from blockdraft.speech.windows import next_window, spans_before_cut, words_before_cut
from blockdraft.text.notices import Notice
from blockdraft.text.streaming import StreamDecoder

_CONTEXT = 100  # So many of the last tokens keep the style and spelling from one window to the next.
_MIN_PROGRESS = 0.1  # A window that covers less of its length has stalled.


class Transcription:
    def __init__(self, whisper: Whisper, recording: Recording, options: Options, *, live: bool) -> None:
        self._whisper, self._recording, self._options = whisper, recording, options
        self._show, self._stream = self._tentative if live else None, StreamDecoder(whisper.tokenizer)
        self._language = None if options.language == AUTO else options.language  # It is the last window's.
        self._segments, self._warnings, self._context = list[SpeechSegment](), list[Notice](), list[int]()
        self._languages, self._passes = Counter[str](), 0  # The first counts the tokens in each language.
        self._raw: Attempt | None = None
        self._is_stalled = False

    def run(self) -> Task[None]:
        """Yield chunks, of which the last has the result."""
        started, failure = time.perf_counter(), None
        with closing(self._recording):
            try:
                yield from self._as_it_is() if self._options.raw else self._window_by_window()
            except InputError as error:
                failure = error
        result = self._result(failure, time.perf_counter() - started)
        yield replace(self._chunk([]), text=result.text[self._stream.length :], result=result)

    def _as_it_is(self) -> Task[None]:
        whisper = self._whisper
        if len(samples := self._recording.peek(whisper.window + 1)) > whisper.window:
            limit = f"{whisper.window / RATE:g} s"
            raise SourceTooLongError(f"A raw recording may last {limit}. Shorten it, or leave out raw.")
        window = WindowDecoder(whisper, samples, Loudness(samples), len(samples), self._options, self._show)
        self._language = self._language or (yield from window.opening()).language
        self._raw = yield from window.raw_attempt(self._language)
        segments = [self._segment(self._raw, slice(None), 0, len(samples))]
        yield self._chunk((yield from self._kept(window, segments, len(samples))))

    def _window_by_window(self) -> Task[None]:
        whisper, recording = self._whisper, self._recording
        while (window := next_window(recording, whisper.window))[1]:
            samples, length = window
            loudness, segments = Loudness(samples), []
            if silence := loudness.leading_silence:
                recording.skip(min(silence * POSITION, len(samples)))
            else:
                segments = yield from self._decode(
                    WindowDecoder(whisper, samples, loudness, length, self._options, self._show)
                )
            yield self._chunk(segments)  # The encoding is gone by now, however long the caller takes.
        if lost := recording.lost_seconds:
            self._warnings.append(Notice("damaged", f"{lost:.2f} s of the file is damaged or missing."))

    def _decode(self, window: WindowDecoder) -> Task[list[SpeechSegment]]:
        opening = yield from window.opening()
        if not (yield from window.holds_speech(opening)):
            return (yield from self._kept(window, [], window.length))
        may_switch = self._options.language == AUTO and checks.is_sure_of(opening, window.loudness)
        if self._language is None or (may_switch and opening.language != self._language):
            self._language, self._context = opening.language, []
        attempt, is_sound = yield from window.best_attempt(self._language, self._context)
        spans, covered = yield from self._before_cut(window, attempt, self._language)
        # If the model keeps stopping after a word, decoding the rest each time would take very long.
        was_stalled, self._is_stalled = self._is_stalled, covered < _MIN_PROGRESS * window.cut
        if was_stalled and self._is_stalled:
            covered, is_sound, self._is_stalled = window.cut, False, False
        where = f"the speech from {self._seconds(0):.0f} s on"
        length = window.length if covered == window.cut else covered * POSITION
        if not is_sound:
            self._warnings.append(Notice("unsure", f"The model is unsure of {where}."))
        elif (
            attempt.is_cut_short
            and covered >= window.cut
            and spans
            and spans[-1].tokens.stop == len(attempt.ids)
        ):
            self._warnings.append(Notice("cut", f"The text of {where} reached the limit on tokens."))
        segments = []
        for tokens, start, end in spans:
            times = window.loudness.trimmed(min(start, covered), min(end or covered, covered))
            segment = self._segment(attempt, tokens, *(min(each * POSITION, length) for each in times))
            segments += [replace(segment, no_speech_prob=opening.no_speech_prob)] * bool(segment.text)
        return (yield from self._kept(window, segments, length))

    def _before_cut(
        self, window: WindowDecoder, attempt: Attempt, language: str
    ) -> Task[tuple[list[Span], int]]:
        """Return the spans that stand, and the positions that they cover. The next window has the rest."""
        spans_of, ids = self._whisper.timestamps.spans, attempt.ids
        if attempt.is_cut_short and len(spans := spans_of(ids)) > 1 and spans[-1].end is None:
            ids = ids[: spans[-1].tokens.start + 1]  # Its last word may be incomplete.
        if (standing := spans_before_cut(spans_of(ids), window.loudness, window.cut)) is not None:
            return standing, window.cut
        [words] = yield from window.timed_words(language, [ids], len(window.loudness.levels))
        count, covered = words_before_cut(words, window.loudness, window.cut)
        return spans_of(ids[: words[count].token] if count < len(words) else ids), covered

    def _kept(
        self, window: WindowDecoder, segments: list[SpeechSegment], length: int
    ) -> Task[list[SpeechSegment]]:
        """Make the segments final, and move on by `length` samples."""
        ids = _ids(segments)
        if segments and self._language:
            self._languages[self._language] += len(ids)
            if self._options.word_timestamps:
                segments = yield from self._with_words(window, segments, self._language, length)
        # Without its timestamps, the context would lead the model to leave them out too.
        self._context, self._passes = ids[-_CONTEXT:], self._passes + window.passes
        self._segments += segments
        self._recording.skip(length)
        return segments

    def _with_words(
        self, window: WindowDecoder, segments: list[SpeechSegment], language: str, length: int
    ) -> Task[list[SpeechSegment]]:
        parts, timed = [segment.token_ids for segment in segments], []
        aligned = yield from window.timed_words(language, parts, -(-length // POSITION))
        for segment, own in zip(segments, aligned, strict=True):
            words = [
                Word(
                    self._seconds(min(start * POSITION, length)),
                    self._seconds(min(end * POSITION, length)),
                    text,
                )
                for text, _, start, end in own
            ]
            start, end = (words[0].start, words[-1].end) if words else (segment.start, segment.end)
            timed.append(replace(segment, words=words, start=start, end=end))
        return timed

    def _segment(self, attempt: Attempt, tokens: slice, start: int, end: int) -> SpeechSegment:
        """`start` and `end` count samples of the window."""
        return SpeechSegment(
            start=self._seconds(start),
            end=self._seconds(end),
            text=self._whisper.text(attempt.ids[tokens]),
            token_ids=attempt.ids[tokens],
            drafted=attempt.drafted[tokens],
            avg_logprob=attempt.avg_logprob,
            compression_ratio=attempt.compression_ratio,
            temperature=attempt.temperature,
        )

    def _seconds(self, offset: int) -> float:
        return round((self._recording.position + offset) / RATE, 3)

    def _chunk(self, segments: list[SpeechSegment]) -> TranscriptChunk:
        text = self._stream.add(self._whisper.text_ids(_ids(segments)))
        return TranscriptChunk(text, segments, self._seconds(0), self._recording.seconds)

    def _tentative(self, attempt: Attempt) -> TranscriptChunk:
        return replace(self._chunk([]), tentative=self._segment(attempt, slice(None), 0, 0))

    def _result(self, failure: InputError | None, seconds: float) -> Transcript:
        warnings, raw = [str(each.message) for each in self._warnings], self._raw
        error = str(failure) if failure else warnings[0] if warnings and self._options.strict else None
        return Transcript(
            text=self._whisper.text(ids := _ids(self._segments)),
            token_ids=ids,
            finish_reason="error" if error else "length" if raw and raw.is_cut_short else "stop",
            verifier_passes=self._passes,
            latency_ms=1000 * seconds,
            warnings=warnings,
            warning_kinds=[each.kind for each in self._warnings],
            error=error,
            error_kind="too_long" if isinstance(failure, SourceTooLongError) else None,
            eos_token=self._whisper.eos if raw and not raw.is_cut_short else None,
            drafted=[flag for segment in self._segments for flag in segment.drafted],
            language=max(self._languages, key=self._languages.__getitem__, default=self._language),
            duration=self._seconds(0),
            segments=self._segments,
        )


def _ids(segments: list[SpeechSegment]) -> list[int]:
    return [token for segment in segments for token in segment.token_ids]
