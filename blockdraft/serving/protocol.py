"""The request that every protocol is translated to: OpenAI's for completions, with our options added."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, defstruct

from blockdraft.errors import OptionError, as_flag, worded
from blockdraft.options import MAX_BEAMS, MAX_PREFIX, SPEECH_OPTIONS, Options, overridden
from blockdraft.serving.errors import ApiError
from blockdraft.serving.fields import Neutral, converted, without_neutral
from blockdraft.text.language_codes import Code

Stop = Annotated[str, Meta(min_length=1, max_length=256)]
Prefix = Annotated[str, Meta(max_length=MAX_PREFIX)]

MAX_ASKED_TOKENS = 65_536
_MAX_BANNED_CHARACTERS = 8192

_NEUTRAL: Neutral = {
    "echo": (False,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "suffix": ("",),
}
# OpenAI's fields that cannot change an output.
_WITHOUT_EFFECT = (
    *("metadata", "parallel_tool_calls", "prediction", "safety_identifier", "service_tier", "store", "user"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
_NOT_PLAIN: Neutral = {"prompt": (), "stream": (False,), "logprobs": (False,), "spans": (False,)}
_SERVER_ONLY = ("batch_size", "batch_tokens", "pretokenized")
_OPTIONS = [option for option in dataclasses.fields(Options) if option.name not in SPEECH_OPTIONS]
# A request sets each other option by a field, which has the option's name unless OpenAI has its own.
_FIELDS = {option.name: option.name for option in _OPTIONS} | {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "num_hypotheses": "n",
    "top_logprobs": "logprobs",
}
_SAME: Mapping[str, str] = {}


class StreamOptions(Struct):
    include_usage: bool | None = None


class CompletionRequest(Struct, forbid_unknown_fields=True):
    """The fields that the server itself reads or limits. `to_request` adds one for each other option."""

    prompt: str | Annotated[list[str], Meta(min_length=1)]
    model: str | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: float | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    n: int | None = None
    best_of: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool | int | None = None  # A number asks for that many alternatives too.
    # OpenAI has none of the following.
    task: str | None = None
    prefix: str | None = None
    source_lang: Code | None = None
    target_lang: Code | None = None
    target_prefix: Prefix | list[Prefix | None] | None = None
    top_k: Annotated[int, Meta(ge=0)] | None = None
    drafter: str | None = None
    block_size: Annotated[int, Meta(ge=1, le=31)] | None = None  # A wide block slows every row of its batch.
    num_beams: int | Literal["auto"] | None = None
    num_hypotheses: int | None = None  # This is the flag's name for `n`.
    bad_word: str | Annotated[list[str], Meta(max_length=256)] | None = None
    timeout: Annotated[float, Meta(gt=0)] | None = None
    spans: bool | None = None

    def __post_init__(self) -> None:
        if sum(map(len, self.bad_word or "")) > _MAX_BANNED_CHARACTERS:
            raise ApiError(
                400, f"`bad_word` has more than {_MAX_BANNED_CHARACTERS:,} characters. Ban fewer.", "bad_word"
            )

    @property
    def prompts(self) -> list[str]:
        return [self.prompt] if isinstance(self.prompt, str) else self.prompt

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def choices(self, options: Options) -> int:
        """Return the number of choices that the answer has for each prompt."""
        return self.n or self.num_hypotheses or (1 if self.best_of else options.num_hypotheses)

    def options(self, defaults: Options) -> Options:
        """Return the request's options over the server's defaults."""
        given = {name: getattr(self, field, None) for name, field in _FIELDS.items()}
        if self.n is None:
            given["num_hypotheses"] = self.num_hypotheses
        if self.logprobs is not None:
            given["logprobs"] = self.logprobs is not False
            given["top_logprobs"] = 0 if isinstance(self.logprobs, bool) else self.logprobs
        if self.best_of and self.best_of > 1:
            given |= self._best_of(self.best_of, defaults)
        if not self._samples(defaults):
            given |= dict.fromkeys(("top_k", "top_p"))  # No cutoff changes the likeliest token.
            wanted, beams = given["num_hypotheses"] or 1, defaults.num_beams
            if given["num_beams"] is None and beams != "auto" and beams < wanted <= MAX_BEAMS:
                given["num_beams"] = wanted
        return overridden(defaults, {name: value for name, value in given.items() if value is not None})

    def unused(self, defaults: Options) -> list[str]:
        """Return a warning if the request seems to expect sampling, which it has not asked for."""
        names = [
            f"`{name}`"
            for name, off in (("top_k", 0), ("top_p", 1))
            if getattr(self, name) not in (None, off)
        ]
        if not names or self.temperature is not None or self._samples(defaults):
            return []
        return [f"{' and '.join(names)} had no effect. Give a `temperature` above 0 to sample."]

    def _samples(self, defaults: Options) -> bool:
        if self.temperature is None:
            return defaults.samples and self.num_beams in (None, 1)
        return self.temperature > 0

    def _best_of(self, count: int, defaults: Options) -> dict[str, int]:
        """Return the options that give `count` samples to choose from, or without a temperature, beams."""
        wanted = self.choices(defaults)
        if wanted > count:
            raise ApiError(400, "`best_of` is below `n`. Give at least as many.", "best_of")
        if self._samples(defaults):
            if self.stream and wanted != count:
                message = "The best samples are known only at the end. Leave out `stream`."
                raise ApiError(400, message, "best_of")
            return {"num_hypotheses": count}
        if self.num_beams not in (None, count):
            raise ApiError(400, "Without a temperature, `best_of` is `num_beams`. Leave one out.", "best_of")
        return {"num_beams": count, "num_hypotheses": wanted}


_OTHER_FIELDS: list[Any] = [
    (_FIELDS[option.name], option.type | None, None)  # type: ignore[operator]
    for option in _OPTIONS
    if _FIELDS[option.name] not in (*CompletionRequest.__struct_fields__, *_SERVER_ONLY)
]
_WholeRequest: Any = defstruct("WholeRequest", _OTHER_FIELDS, bases=(CompletionRequest,))


def to_request(fields: dict[str, Any]) -> CompletionRequest:
    used = {name: value for name, value in fields.items() if name not in _WITHOUT_EFFECT}
    request: CompletionRequest = converted(without_neutral(used, _NEUTRAL), _WholeRequest)
    return request


def plain_request(prompts: list[str], fields: dict[str, Any]) -> CompletionRequest:
    """Return a request for a protocol whose answer holds only whole texts."""
    return to_request(without_neutral(fields, _NOT_PLAIN) | {"prompt": prompts})


def as_field(option: str, renamed: Mapping[str, str] = _SAME) -> str:
    """Spell an option as a request's field, or as the server's flag if no request can set it."""
    field = _field(option, renamed)
    return f"`{field}`" if field else as_flag(option)


def to_api_error(error: OptionError, renamed: Mapping[str, str] = _SAME) -> ApiError:
    message = worded(error.message, lambda option: as_field(option, renamed))
    return ApiError(400, message[:4000], _field(error.field or "", renamed))


def _field(option: str, renamed: Mapping[str, str]) -> str | None:
    """Return the field that sets an option. `renamed` has another protocol's names for our fields."""
    field = None if option in _SERVER_ONLY else option if option in SPEECH_OPTIONS else _FIELDS.get(option)
    return field and renamed.get(field, field)
