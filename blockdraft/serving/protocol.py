"""OpenAI's completions request and errors, and what they mean here."""

import re
from dataclasses import replace
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from blockdraft.errors import OptionError, as_flag, worded
from blockdraft.runtime.options import Options

MAX_REQUESTED_BLOCK = 31  # a wide block slows every row of its batch

Stop = Annotated[str, Meta(min_length=1, max_length=256)]

# OpenAI's settings that greedy decoding honours only at these values.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "temperature": (0,),
    "top_p": (1,),
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "logprobs": (),
    "suffix": ("",),
}
_VERIFICATION = ("beta", "tau", "drafter", "block_size")
_PASSED_ON = (*_VERIFICATION, "preset", "source_lang", "target_lang", "truncate", "split_sentences")
# The request's field for each option.
_FIELDS = {name: name for name in _PASSED_ON} | {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
}
_KINDS = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = _KINDS.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"WWW-Authenticate": "Bearer"}
        return {"Retry-After": "1"} if self.status in (429, 503) else {}


class StreamOptions(Struct):
    include_usage: bool | None = None


class Request(Struct, forbid_unknown_fields=True):
    prompt: str | Annotated[list[str], Meta(min_length=1)]
    model: str | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    seed: int | None = None  # these two change nothing
    user: str | None = None
    # Ours.
    min_tokens: Annotated[int, Meta(ge=0)] | None = None
    source_lang: str | None = None
    target_lang: str | None = None
    beta: int | None = None
    tau: float | None = None
    preset: str | None = None
    drafter: str | None = None
    block_size: Annotated[int, Meta(ge=1, le=MAX_REQUESTED_BLOCK)] | None = None
    truncate: bool | None = None
    split_sentences: bool | None = None
    timeout: Annotated[float, Meta(gt=0)] | None = None
    spans: bool | None = None

    @property
    def prompts(self) -> list[str]:
        return [self.prompt] if isinstance(self.prompt, str) else self.prompt

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def options(self, defaults: Options) -> Options:
        given = {
            name: value for name, field in _FIELDS.items() if (value := getattr(self, field)) is not None
        }
        # A request's verification settings replace the server's, since a preset excludes the other settings.
        if "preset" in given:
            defaults = replace(defaults, **{name: getattr(Options(), name) for name in _VERIFICATION})
        elif given.keys() & _VERIFICATION:
            defaults = replace(defaults, preset=None)
        return replace(defaults, **given)


def parse_request(body: bytes) -> Request:
    try:
        fields = msgspec.json.decode(body, type=dict[str, Any])
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise ApiError(400, f"The body is not a JSON object in UTF-8: {str(error)[:200]}.") from error
    for name, honoured in _NEUTRAL.items():
        if (value := fields.pop(name, None)) is not None and value not in honoured:
            allowed = "".join(f", or give {msgspec.json.encode(option).decode()}" for option in honoured)
            raise ApiError(
                400, f"Blockdraft decodes greedily and cannot honour `{name}`. Leave it out{allowed}.", name
            )
    try:
        return msgspec.convert(fields, Request)
    except msgspec.ValidationError as error:
        named = re.search(r"`\$\.(\w+)|field `(\w+)`", message := str(error)[:300])
        raise ApiError(400, f"{message}.", named and (named[1] or named[2])) from error


def as_field(option: str) -> str:
    """An option that a request cannot set is the server's flag."""
    return f"`{_FIELDS[option]}`" if option in _FIELDS else as_flag(option)


def to_api_error(error: OptionError) -> ApiError:
    return ApiError(400, worded(error.message, as_field)[:4000], _FIELDS.get(error.field or ""))
