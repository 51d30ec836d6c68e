"""The options of a call. The command line's flags and the server's request fields are made from these."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any, Literal, Protocol

from blockdraft.errors import Message, OptionError

DRAFTERS = ("auto", "none", "copy", "int4", "int8", "model")  # "int8" is another name for "int4".
MAX_BEAMS = 32
MAX_THREADS = 1024
MAX_COUNT = 2**62  # Any count fits the 64 bits that the libraries take.
MAX_CHARACTERS = 200_000  # One input has a limit, since tokenising takes time and memory in proportion.
MAX_CODE = 60  # This and the limits below count characters.
MAX_PREFIX = 4000

# Only models of speech take the first of these, and only models of text the second.
SPEECH_OPTIONS = ("language", "translate", "prompt", "word_timestamps")
TEXT_OPTIONS = (
    *("source_lang", "target_lang", "task", "prefix", "protect", "truncate", "split_sentences"),
    *("pretokenized", "target_prefix", "num_hypotheses", "logprobs", "top_logprobs"),
)

_MAX_WORD = 200
_TEXT_LIMITS = {"prefix": MAX_PREFIX, "source_lang": MAX_CODE, "target_lang": MAX_CODE}
_TEXT_LIMITS |= {"language": MAX_CODE, "prompt": MAX_PREFIX}

_SET_BY_PRESET = ("beta", "tau", "block_size", "drafter")
_BEAM_SETTINGS = ("length_penalty", "early_stopping")
_CUTOFFS = {"top_k": 0, "top_p": 1}  # Each cuts nothing at this value.


class Drafter(Protocol):
    def draft(self, batch: list[Any], limits: list[int]) -> Iterable[list[int]]:
        """Return at most `limit` next tokens for each sequence, which has `source_ids` and `tokens`."""


def _count(default: int | None, low: int, high: int = MAX_COUNT) -> Any:
    return field(default=default, metadata={"range": (Integral, low, high)})


def _real(default: float | None, low: float, high: float = math.inf) -> Any:
    return field(default=default, metadata={"range": (Real, low, high)})


@dataclass(frozen=True, kw_only=True)
class DecodingOptions:
    """How the runtime drafts, batches and searches. None of these options concerns text."""

    drafter: str | Drafter = "auto"
    block_size: int | None = _count(None, 1, 256)
    beta: int = _count(1, 1)
    tau: float = _real(1.0, 0)
    preset: str | None = None
    batch_size: int = _count(8, 1)
    batch_tokens: int = _count(8192, 1)
    num_beams: int | Literal["auto"] = _count(1, 1, MAX_BEAMS)
    length_penalty: float | None = _real(None, -10, 10)
    early_stopping: bool | Literal["never"] | None = None
    num_hypotheses: int = _count(1, 1, 128)
    temperature: float = _real(0.0, 0, 1000)
    top_k: int | None = _count(None, 0)
    top_p: float | None = _real(None, 0, 1)
    seed: int | None = _count(None, -(2**63), 2**64 - 1)
    logprobs: bool = False
    top_logprobs: int = _count(0, 0, 16)

    def __post_init__(self) -> None:
        if self.drafter not in DRAFTERS and not hasattr(self.drafter, "draft"):
            raise OptionError.unknown("drafter", self.drafter, DRAFTERS)
        if self.early_stopping not in (None, True, False, "never"):
            raise OptionError.unknown("early_stopping", self.early_stopping, ("true", "false", "never"))
        for option in fields(self):
            value = getattr(self, option.name)
            is_given = value is not option.default and (option.name, value) != ("num_beams", "auto")
            if is_given and "range" in option.metadata:
                _require_number(option.name, value, *option.metadata["range"])
        if reason := next(self._conflicts(), None):
            raise OptionError(Message(reason))

    @property
    def uses_beams(self) -> bool:
        return self.num_beams != 1

    @property
    def samples(self) -> bool:
        return self.temperature > 0

    def _conflicts(self) -> Iterator[str]:
        """Yield a reason for each conflict. The first option that it names becomes the error's field."""
        if self.preset is not None and any(
            getattr(self, name) != getattr(DecodingOptions, name) for name in _SET_BY_PRESET
        ):
            yield "A {preset} holds only as measured. Leave out {beta}, {tau}, {block_size} and {drafter}."
        if self.uses_beams and self.samples:
            yield "{num_beams} searches for the best output, and {temperature} draws one. Leave one out."
        if (self.beta > 1 or self.preset is not None) and (self.uses_beams or self.samples):
            yield "{beta} above 1 and {preset} relax only greedy decoding. Leave them out of other searches."
        for name in _BEAM_SETTINGS:
            if getattr(self, name) is not None and not self.uses_beams:
                yield f"{{{name}}} is a setting of beam search. Give {{num_beams}} too, or leave it out."
        for name, neutral in _CUTOFFS.items():
            if getattr(self, name) not in (None, neutral) and not self.samples:
                yield f"{{{name}}} is a setting of sampling. Give a {{temperature}} above 0, or leave it out."
        if self.num_beams != "auto" and self.num_hypotheses > self.num_beams and not self.samples:
            yield "{num_hypotheses} is above {num_beams}. Give as many beams, or a {temperature} to sample."
        if self.top_logprobs and not self.logprobs:
            yield "{top_logprobs} adds to {logprobs}. Give that too."


@dataclass(frozen=True, kw_only=True)
class Options(DecodingOptions):
    """Each field is the flag of the same name, which the help of `generate` or `transcribe` describes.

    `None` leaves a choice to the checkpoint, or for `block_size`, to the drafter. It turns `protect` and
    `split_sentences` on for a translator, unless `raw` is set.
    """

    source_lang: str | None = None
    target_lang: str | None = None
    task: str | None = None
    prefix: str | None = None
    raw: bool = False
    strict: bool = False
    protect: bool | None = None
    truncate: bool = False
    split_sentences: bool | None = None
    pretokenized: bool = False
    target_prefix: str | Sequence[str | None] | None = None  # A list has one prefix for each input.
    max_new_tokens: int | None = _count(None, 1)
    min_new_tokens: int | None = _count(None, 0)
    no_repeat_ngram_size: int | None = _count(None, 0)
    repetition_penalty: float | None = _real(None, 0.01, 100)
    bad_word: str | Sequence[str] = ()
    language: str | None = None
    translate: bool = False
    prompt: str | None = None
    word_timestamps: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "bad_word", _texts("bad_word", self.bad_word))
        if not isinstance(self.target_prefix, str | None):
            prefixes = _texts("target_prefix", self.target_prefix, blanks=True)
            object.__setattr__(self, "target_prefix", prefixes)
        for name, limit in _TEXT_LIMITS.items():
            if not ((text := getattr(self, name)) is None or (isinstance(text, str) and len(text) <= limit)):
                raise OptionError.invalid(
                    name, str(text)[:MAX_CODE], f"Give text of at most {limit} characters"
                )
        super().__post_init__()

    def _conflicts(self) -> Iterator[str]:
        yield from super()._conflicts()
        if (self.min_new_tokens or 0) > (self.max_new_tokens or math.inf):
            yield "{min_new_tokens} is above {max_new_tokens}. Lower one or raise the other."
        if self.task is not None and self.prefix is not None:
            yield "{task} sets its own prefix. Give {task} or {prefix}, not both."


def overridden(defaults: Options, given: dict[str, Any]) -> Options:
    """Put the `given` options over `defaults`, and reset the defaults that cannot go with them."""
    uses_beams, samples = given.get("num_beams", 1) != 1, bool(given.get("temperature"))
    is_relaxed = "preset" in given or given.get("beta", 1) > 1
    reset: list[str] = []
    if given.keys() & {"task", "prefix"}:
        reset += ["task", "prefix"]
    if "preset" in given:
        reset += _SET_BY_PRESET
    if given.keys() & _SET_BY_PRESET:
        reset += ["preset"]
    if uses_beams or samples:
        reset += ["preset", "beta"]
    if samples or is_relaxed or given.get("num_beams") == 1:
        reset += ["num_beams", *_BEAM_SETTINGS]
    if uses_beams or is_relaxed:
        reset += ["temperature", *_CUTOFFS]
    if given.get("temperature") == 0:  # Clients send cutoffs even when they ask for greedy decoding.
        given = given | dict.fromkeys(_CUTOFFS)
    return replace(defaults, **{name: getattr(Options, name) for name in reset} | given)


def require_unset(options: Options, names: Iterable[str], kind: str) -> None:
    for name in names:
        if getattr(options, name) != getattr(Options, name):
            raise OptionError(Message(f"{{{name}}} is for models of {kind}. Leave it out."))


def require_count(name: str, value: object, maximum: int = MAX_COUNT) -> None:
    _require_number(name, value, Integral, 1, maximum)


def _require_number(name: str, value: Any, kind: type, low: float, high: float) -> None:
    noun = "whole number" if kind is Integral else "number"
    is_number = isinstance(value, kind) and not isinstance(value, bool)
    if not (is_number and value >= low):  # NaN fails here too.
        raise OptionError.invalid(name, value, f"Give a {noun} of at least {low}")
    if value > high:
        raise OptionError.invalid(name, value, f"Give at most {high}")


def _is_word(text: str) -> bool:
    return 0 < len(text.strip()) <= _MAX_WORD and text.isprintable()


def _texts(name: str, given: Any, *, blanks: bool = False) -> tuple[str, ...]:
    """Return one text or several as a tuple. Unless `blanks` are allowed, each must be a short phrase."""
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    texts = tuple("" if text is None else text for text in items)
    if wrong := [text for text in texts if not isinstance(text, str) or not (blanks or _is_word(text))]:
        limit = "" if blanks else f", each of 1 to {_MAX_WORD} characters"
        raise OptionError.invalid(name, str(wrong[0])[:_MAX_WORD], f"Give text, or a list of texts{limit}")
    return texts
