"""OpenAI's audio API: transcriptions, and translations into English."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, Literal

from msgspec import Struct
from starlette.responses import JSONResponse, PlainTextResponse, Response

from blockdraft.options import Options
from blockdraft.results import SpeechSegment, Transcript, TranscriptChunk
from blockdraft.serving.errors import ApiError
from blockdraft.serving.fields import Neutral, separated, without_neutral
from blockdraft.serving.protocol import CompletionRequest, to_request
from blockdraft.serving.protocols.adapter import Adapter
from blockdraft.serving.protocols.completions import CompletionsAdapter
from blockdraft.speech.subtitles import document
from blockdraft.text.language_codes import Tag
from blockdraft.text.streaming import SpanSplitter

_NEUTRAL: Neutral = {
    "chunking_strategy": ("auto",),
    **dict.fromkeys(("include", "keywords", "known_speaker_names", "known_speaker_references"), ()),
    **dict.fromkeys(("languages", "chunking_strategy[type]"), ()),
    # These are fields of a completion.
    "best_of": (1,),
    "stop": (),
}
_SUBTITLES = ("srt", "vtt")
_WINDOW_FIELDS = ("temperature", "avg_logprob", "compression_ratio", "no_speech_prob")


class _Audio(Struct):
    """These are the fields of speech. Any other is read as a field of a completion."""

    language: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    timestamp_granularities: tuple[Literal["word", "segment"], ...] = ()
    live: bool = False  # This is our own.


class TranscriptionAdapter(Adapter):
    protocol = "transcriptions"
    translates: ClassVar[bool] = False
    error_response = staticmethod(CompletionsAdapter.error_response)

    def parse(self, given: dict[str, Any]) -> CompletionRequest:
        own, fields = separated(without_neutral(given, _NEUTRAL), _Audio)
        request, self._own, self.is_live = to_request(fields | {"prompt": ""}), own, own.live
        for field, is_given, is_met, need in (
            ("timestamp_granularities", own.timestamp_granularities, self._is_verbose, "verbose_json"),
            ("stream", request.stream, own.response_format not in _SUBTITLES, "json, text or verbose_json"),
            ("spans", request.spans, "json" in own.response_format, "json or verbose_json"),
        ):
            if is_given and not is_met:
                raise ApiError(400, f"`{field}` needs the `response_format` {need}. Change either.", field)
        if own.live and not request.stream:
            raise ApiError(400, "`live` adds events to a stream. Set `stream` to true.", "live")
        self.model = self.models.named(request.model, "speech")
        self._whisper = self.model.generator.speech.whisper
        if self.translates and not self._whisper.speech.languages:
            raise ApiError(400, "This model knows only English. Use /v1/audio/transcriptions.", "model")
        return request

    def options(self) -> Options:
        own, options = self._own, self.request.options(self.model.options)
        return replace(
            options,
            language=own.language or options.language,
            prompt=own.prompt or options.prompt,
            translate=self.translates,
            word_timestamps="word" in own.timestamp_granularities,
        )

    def response(self, transcript: Transcript) -> Response:
        if (format := self._own.response_format) in _SUBTITLES:
            media_type = "text/vtt" if format == "vtt" else None
            return PlainTextResponse(document(transcript.segments, format), media_type=media_type)
        if format == "text":
            return PlainTextResponse(f"{transcript.text}\n")
        usage = {"type": "duration", "seconds": transcript.duration}
        return JSONResponse(self._fields(transcript) | {"usage": usage})

    def events(self, chunk: TranscriptChunk, duration: float) -> Iterator[dict[str, Any]]:
        if chunk.text:
            yield {"type": "transcript.text.delta", "delta": chunk.text}
        if self.is_live:
            text = chunk.tentative.text if chunk.tentative else ""
            yield {"type": "transcript.text.tentative", "text": text, "progress": chunk.seconds / duration}

    def last_event(self, transcript: Transcript) -> dict[str, Any]:
        done = {"type": "transcript.text.done"} | self._fields(transcript)
        if self._is_verbose:
            done |= {format: document(transcript.segments, format) for format in _SUBTITLES}
        return done

    @property
    def _is_verbose(self) -> bool:
        return self._own.response_format == "verbose_json"

    def _fields(self, transcript: Transcript) -> dict[str, Any]:
        fields: dict[str, Any] = {"text": transcript.text}
        if self._is_verbose:
            code = "en" if self.translates else transcript.language
            fields |= {
                "task": "translate" if self.translates else "transcribe",
                "language": Tag.of(code).name.lower() if code else "",
                "duration": transcript.duration,
                "segments": [_segment(*numbered) for numbered in enumerate(transcript.segments)],
            }
        if "word" in self._own.timestamp_granularities:
            words = (word for segment in transcript.segments for word in segment.words or ())
            fields["words"] = [
                {"word": text.strip(), "start": start, "end": end} for start, end, text in words
            ]
        if self.request.spans:
            splitter = SpanSplitter(self._whisper.tokenizer)
            for token, is_drafted in zip(transcript.token_ids, transcript.drafted, strict=True):
                splitter.add(self._whisper.text_ids([token]), [is_drafted])
            fields["spans"] = [span._asdict() for span in splitter.spans(transcript.text)]
        warnings = self.warnings + transcript.warnings
        return fields | ({"warnings": warnings} if warnings else {})


class TranslationAdapter(TranscriptionAdapter):
    protocol, translates = "translations", True


def _segment(number: int, segment: SpeechSegment) -> dict[str, Any]:
    """OpenAI counts `seek` in hundredths of a second."""
    row = {"id": number, "seek": round(100 * segment.start), "start": segment.start, "end": segment.end}
    window = {name: getattr(segment, name) for name in _WINDOW_FIELDS}
    return row | {"text": segment.text, "tokens": segment.token_ids} | window
