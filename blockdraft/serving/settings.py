"""A server's limits."""

import math
import os
from dataclasses import dataclass, field

from blockdraft.errors import Message, OptionError
from blockdraft.options import Options, require_count

API_KEY_VARIABLE = "BLOCKDRAFT_API_KEY"
BATCH_SIZE = 32


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`options` holds a request's defaults. `blockdraft serve --help` describes the other fields."""

    options: Options = field(default_factory=lambda: Options(batch_size=BATCH_SIZE))
    name: str | None = None
    max_requests: int = 128
    max_queued_inputs: int = 4096
    max_inputs: int = 1024
    max_body_bytes: int = 1 << 20
    max_tokens: int = 1024  # A request may always ask for the default length, even if that is more.
    timeout: float = 120.0
    api_key: str | None = field(default_factory=lambda: os.environ.get(API_KEY_VARIABLE) or None, repr=False)

    def __post_init__(self) -> None:
        for name in ("max_requests", "max_queued_inputs", "max_inputs", "max_body_bytes", "max_tokens"):
            require_count(name, getattr(self, name))
        if self.max_inputs > self.max_queued_inputs:
            raise OptionError(
                Message("{max_inputs} is above {max_queued_inputs}. Lower one or raise the other.")
            )
        if not 0 < self.timeout < math.inf:
            raise OptionError.invalid("timeout", self.timeout, "Give a positive number of seconds")
