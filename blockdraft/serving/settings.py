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
    options: Options = field(default_factory=lambda: Options(batch_size=BATCH_SIZE))  # a request's defaults
    name: str | None = None  # of the model; by default, of the bundle's folder
    max_requests: int = 128  # being read, waiting or running
    max_queued_inputs: int = 4096  # of all those requests
    max_inputs: int = 1024  # of one
    max_body_bytes: int = 1 << 20
    max_tokens: int = 1024  # the most that a request may ask for, unless the default is more
    timeout: float = 120.0  # seconds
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
