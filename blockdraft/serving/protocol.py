"""The request that every protocol is translated to: OpenAI's for completions, with our fields added."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from blockdraft.errors import OptionError, as_flag, worded
from blockdraft.options import Options, without_cutoffs_at_zero
from blockdraft.serving.errors import ApiError
from blockdraft.serving.fields import Neutral, converted, json_fields, without_neutral

MAX_REQUESTED_BLOCK = 31  # a wide block slows every row of its batch

Stop = Annotated[str, Meta(min_length=1, max_length=256)]
Words = Annotated[list[str], Meta(max_length=256)]

_NEUTRAL: Neutral = {
    "echo": (False,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "suffix": ("",),
}
_NOT_PLAIN: Neutral = {"prompt": (), "stream": (False,), "logprobs": (False,), "spans": (False,)}
_VERIFICATION = ("beta", "tau", "drafter", "block_size")
_BEAMS = ("num_beams", "length_penalty", "early_stopping")
_SAMPLING = ("temperature", "top_k", "top_p")
_RULES = ("target_prefix", "no_repeat_ngram_size", "repetition_penalty", "bad_word", "bad_words")
_TEXT = ("source_lang", "target_lang", "task", "prefix", "protect", "truncate", "split_sentences")
_PASSED_ON = (*_VERIFICATION, *_BEAMS, *_SAMPLING, *_RULES, *_TEXT, "preset", "seed")
# The request's field for each option.
_FIELDS = {name: name for name in _PASSED_ON} | {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "num_hypotheses": "n",
    "top_logprobs": "logprobs",
}
_SAME: Mapping[str, str] = {}


class StreamOptions(Struct):
    include_usage: bool | None = None


class CompletionRequest(Struct, forbid_unknown_fields=True):
    prompt: str | Annotated[list[str], Meta(min_length=1)]
    model: str | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    n: int | None = None
    best_of: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool | int | None = None  # a number asks for that many alternatives too
    user: str | None = None  # changes nothing
    # Ours.
    min_tokens: Annotated[int, Meta(ge=0)] | None = None
    source_lang: str | None = None
    target_lang: str | None = None
    task: str | None = None
    prefix: str | None = None
    protect: bool | None = None
    beta: int | None = None
    tau: float | None = None
    preset: str | None = None
    drafter: str | None = None
    block_size: Annotated[int, Meta(ge=1, le=MAX_REQUESTED_BLOCK)] | None = None
    truncate: bool | None = None
    split_sentences: bool | None = None
    num_beams: int | Literal["auto"] | None = None
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None
    num_hypotheses: int | None = None  # the same as `n`
    top_k: int | None = None
    target_prefix: str | list[str | None] | None = None
    no_repeat_ngram_size: int | None = None
    repetition_penalty: float | None = None
    bad_word: str | Words | None = None
    bad_words: Words | None = None
    timeout: Annotated[float, Meta(gt=0)] | None = None
    spans: bool | None = None

    @property
    def prompts(self) -> list[str]:
        return [self.prompt] if isinstance(self.prompt, str) else self.prompt

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def choices(self, options: Options) -> int:
        """For each prompt."""
        return self.n or self.num_hypotheses or (1 if self.best_of else options.num_hypotheses)

    def options(self, defaults: Options) -> Options:
        given = without_cutoffs_at_zero(
            {name: value for name, field in _FIELDS.items() if (value := getattr(self, field)) is not None}
        )
        if self.num_hypotheses is not None:
            given.setdefault("num_hypotheses", self.num_hypotheses)
        if self.logprobs is not None:
            given["logprobs"] = self.logprobs is not False
            given["top_logprobs"] = 0 if isinstance(self.logprobs, bool) else self.logprobs
        if (self.best_of or 1) > 1:
            given |= self._best_of(defaults)
        unset = Options()
        return replace(defaults, **{name: getattr(unset, name) for name in _displaced(given)} | given)

    def _best_of(self, defaults: Options) -> dict[str, Any]:
        """So many samples to choose from. Without a temperature, it is a number of beams."""
        samples = (
            defaults.samples and not self.num_beams if self.temperature is None else self.temperature > 0
        )
        wanted = self.choices(defaults)
        if wanted > (self.best_of or 1):
            raise ApiError(400, "`best_of` is below `n`. Give at least as many.", "best_of")
        if samples and self.stream and wanted != self.best_of:
            raise ApiError(400, "The best samples are known only at the end. Leave out `stream`.", "best_of")
        if not samples and self.num_beams not in (None, self.best_of):
            raise ApiError(400, "Without a temperature, `best_of` is `num_beams`. Leave one out.", "best_of")
        return (
            {"num_hypotheses": self.best_of}
            if samples
            else {"num_beams": self.best_of, "num_hypotheses": wanted}
        )


def _displaced(given: dict[str, Any]) -> list[str]:
    """The server's defaults that cannot go with what a request asks for."""
    names: list[str] = []
    has_beams, samples = given.get("num_beams", 1) != 1, bool(given.get("temperature"))
    is_relaxed = "preset" in given or given.get("beta", 1) > 1
    if given.keys() & {"task", "prefix"}:
        names += ["task", "prefix"]
    if given.get("target_prefix"):
        names.append("protect")
    if "preset" in given:
        names += _VERIFICATION
    if has_beams or samples or given.keys() & _VERIFICATION:
        names.append("preset")
    if has_beams or samples:
        names.append("beta")
    if samples or is_relaxed or given.get("num_beams") == 1:
        names += _BEAMS
    if has_beams or is_relaxed or given.get("temperature") == 0:
        names += [*_SAMPLING, "do_sample"]
    return names


def parse_request(body: bytes) -> CompletionRequest:
    return to_request(json_fields(body))


def to_request(fields: dict[str, Any]) -> CompletionRequest:
    return converted(without_neutral(fields, _NEUTRAL), CompletionRequest)


def plain_request(prompts: list[str], fields: dict[str, Any]) -> CompletionRequest:
    """For a protocol whose answer holds whole texts alone."""
    return to_request(without_neutral(fields, _NOT_PLAIN) | {"prompt": prompts})


def as_field(option: str, renamed: Mapping[str, str] = _SAME) -> str:
    """An option that a request cannot set is the server's flag."""
    field = _field("top_logprobs" if option == "logprobs" else option, renamed)
    return f"`{field}`" if field else as_flag(option)


def to_api_error(error: OptionError, renamed: Mapping[str, str] = _SAME) -> ApiError:
    message = worded(error.message, lambda option: as_field(option, renamed))
    return ApiError(400, message[:4000], _field(error.field or "", renamed))


def _field(option: str, renamed: Mapping[str, str]) -> str | None:
    """`renamed` has another protocol's names for the fields of `CompletionRequest`."""
    field = _FIELDS.get(option)
    return field and renamed.get(field, field)
