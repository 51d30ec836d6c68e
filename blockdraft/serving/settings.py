"""A server's limits. `docs/serving.md` lists them all."""

import math
import os
import re
from dataclasses import dataclass, field, fields

from blockdraft.errors import BlockdraftError, Message, OptionError
from blockdraft.options import Options, require_count

API_KEY_VARIABLE = "BLOCKDRAFT_API_KEY"
BATCH_SIZE = 32
MAX_HEADER_BYTES = 32 << 10

_ORIGIN = re.compile(r"\*|[a-z][a-z+.-]*://[^\s/*]+")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`options` holds a request's defaults. `blockdraft serve --help` describes the other fields."""

    options: Options = field(default_factory=lambda: Options(batch_size=BATCH_SIZE))
    max_requests: int = 128
    max_queued_inputs: int = 4096
    max_inputs: int = 1024
    max_body_bytes: int = 1 << 20
    max_upload_bytes: int = 25 << 20
    max_audio_seconds: int = 1800
    max_tokens: int = 1024  # A source may always have the default length, even if that is more.
    timeout: float = 120.0
    allow_origin: tuple[str, ...] = ()
    allow_host: tuple[str, ...] = ()
    request_log: str | None = None
    api_key: str | None = field(default_factory=lambda: os.environ.get(API_KEY_VARIABLE), repr=False)

    def __post_init__(self) -> None:
        for name in (each.name for each in fields(self) if each.name.startswith("max_")):
            require_count(name, getattr(self, name))
        if self.max_inputs > self.max_queued_inputs:
            raise OptionError(
                Message("{max_inputs} is above {max_queued_inputs}. Lower one or raise the other.")
            )
        if not 0 < self.timeout < math.inf:
            raise OptionError.invalid("timeout", self.timeout, "Give a positive number of seconds")
        if wrong := next((origin for origin in self.origins if not _ORIGIN.fullmatch(origin)), None):
            raise OptionError.invalid("allow_origin", wrong, "Give one such as https://example.org, or *")
        if self.api_key is not None and not self.api_key.strip():
            raise BlockdraftError(
                f"{API_KEY_VARIABLE} is set but empty. Give it a key, or unset it to serve without one."
            )

    @property
    def longest_request(self) -> float:
        return self.timeout + self.max_audio_seconds

    @property
    def origins(self) -> set[str]:
        return {origin.lower().removesuffix("/") for origin in self.allow_origin}
