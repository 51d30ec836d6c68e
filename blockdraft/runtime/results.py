"""What decoding returns."""

from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "error"]


@dataclass(frozen=True, kw_only=True)
class Result:
    text: str = ""
    token_ids: list[int] = field(default_factory=list)  # without the start token and the final EOS
    finish_reason: FinishReason
    verifier_passes: int = 0
    latency_ms: float = 0.0  # from joining the batch to the last token
    warnings: list[str] = field(default_factory=list)
    error: str | None = None
    eos_token: int | None = None  # the final EOS, if the output has one
    drafted: list[bool] = field(default_factory=list)  # for each token and the EOS; or the verifier's own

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
        return row if self.error is None else row | {"error": self.error}


@dataclass(frozen=True)
class Chunk:
    """What has been accepted since the chunk before. The last chunk carries the whole result."""

    text: str
    token_ids: list[int]
    result: Result | None = None
    drafted: list[bool] = field(default_factory=list)  # for each of `token_ids`

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.result.finish_reason if self.result else None
