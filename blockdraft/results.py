"""What decoding returns."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

FinishReason = Literal["stop", "length", "error"]

SCORE_FIELDS = ("score", "token_logprobs", "top_logprobs", "hypotheses")


class TokenLogprob(NamedTuple):
    token: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens in its place


@dataclass(frozen=True, kw_only=True)
class Result:
    text: str = ""
    token_ids: list[int] = field(default_factory=list)  # without the start token and the final EOS
    finish_reason: FinishReason
    verifier_passes: int = 0
    latency_ms: float = 0.0  # from joining the batch to the last token
    warnings: list[str] = field(default_factory=list)
    warning_kinds: list[str] = field(default_factory=list)  # for each warning; none holds a user's text
    error: str | None = None
    eos_token: int | None = None  # the final EOS, if the output has one
    drafted: list[bool] = field(default_factory=list)  # for each token and the EOS; or the verifier's own
    token_logprobs: list[float] | None = None  # the model's own, before any rule; with the final EOS
    top_logprobs: list[dict[int, float]] | None = None
    score: float | None = None  # a beam search's own, or else the sum of `token_logprobs`
    hypotheses: list["Result"] = field(default_factory=list)  # if several were asked for; this is the first

    @property
    def generated_tokens(self) -> int:
        """The final EOS included, since it costs a position like any other token."""
        return len(self.token_ids) + (self.eos_token is not None)

    def to_row(self) -> dict[str, Any]:
        """The row that `generate --json` writes."""
        row = {
            "text": self.text,
            "token_ids": self.token_ids,
            "finish_reason": self.finish_reason,
            "verifier_passes": self.verifier_passes,
            "latency_ms": round(self.latency_ms, 2),
            "warnings": self.warnings,
        }
        return row | self.scores_row() | ({} if self.error is None else {"error": self.error})

    def scores_row(self) -> dict[str, Any]:
        """The fields that only some options give."""
        hypotheses = [
            {"text": each.text, "token_ids": each.token_ids, "finish_reason": each.finish_reason}
            | each.scores_row()
            for each in self.hypotheses
        ]
        values = self.score, self.token_logprobs, self.top_logprobs, hypotheses or None
        return {name: value for name, value in zip(SCORE_FIELDS, values, strict=True) if value is not None}


@dataclass(frozen=True)
class Chunk:
    """What has been accepted since the chunk before. The last chunk carries the whole result."""

    text: str
    token_ids: list[int]
    result: Result | None = None
    drafted: list[bool] = field(default_factory=list)  # for each of `token_ids`
    logprobs: list[TokenLogprob] = field(default_factory=list)  # if asked for: for those, and any EOS

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.result.finish_reason if self.result else None


class Word(NamedTuple):
    start: float  # Times are in seconds from the start of the recording.
    end: float
    text: str


@dataclass(frozen=True, kw_only=True)
class SpeechSegment:
    start: float
    end: float
    text: str
    token_ids: list[int]  # with its timestamps
    drafted: list[bool]  # for each of `token_ids`
    words: list[Word] | None = None  # if asked for
    # These describe the window in which it was decoded.
    avg_logprob: float = 0.0
    no_speech_prob: float = 0.0
    compression_ratio: float = 0.0
    temperature: float = 0.0

    def to_row(self) -> dict[str, Any]:
        row: dict[str, Any] = {"start": self.start, "end": self.end, "text": self.text}
        return row if self.words is None else row | {"words": [word._asdict() for word in self.words]}


@dataclass(frozen=True, kw_only=True)
class Transcript(Result):
    """One that has failed keeps the segments from before the failure."""

    language: str | None = None  # This is what was spoken, or None if nothing was and none was given.
    duration: float = 0.0
    error_kind: Literal["too_long"] | None = None
    segments: list[SpeechSegment] = field(default_factory=list)

    def to_row(self) -> dict[str, Any]:
        """The row that `transcribe --format json` writes."""
        segments = [segment.to_row() for segment in self.segments]
        return super().to_row() | {"language": self.language, "duration": self.duration, "segments": segments}


@dataclass(frozen=True)
class TranscriptChunk:
    """The segments that have become final since the chunk before. The last chunk carries the whole result."""

    text: str  # A recording's chunks join to its result's text.
    segments: list[SpeechSegment]
    seconds: float  # So much of the recording is done.
    duration: float | None  # Until the end, this is what the file states.
    tentative: SpeechSegment | None = None  # This is being decoded, and the next chunk replaces it.
    result: Transcript | None = None
