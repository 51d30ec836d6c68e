"""Decoding options, checked when they are made."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import InitVar, dataclass
from numbers import Integral, Real
from typing import Any, Literal, Protocol

from blockdraft.errors import Message, OptionError

DRAFTERS = ("auto", "none", "copy", "int8", "model")
MAX_BLOCK_SIZE = 256
MAX_BEAMS = 32
MAX_CHARACTERS = 200_000  # of one input; tokenising takes time and memory in proportion

_MAX_WORD = 200
_MAX_PREFIX = 4000

# The range of each option that is a whole number.
_COUNTS = {
    "beta": (1, math.inf),
    "batch_size": (1, math.inf),
    "batch_tokens": (1, math.inf),
    "block_size": (1, MAX_BLOCK_SIZE),
    "max_new_tokens": (1, math.inf),
    "min_new_tokens": (0, math.inf),
    "num_beams": (1, MAX_BEAMS),
    "num_hypotheses": (1, 128),
    "top_k": (0, math.inf),
    "seed": (-(2**63), 2**64 - 1),
    "no_repeat_ngram_size": (0, math.inf),
    "top_logprobs": (0, 16),
}
_REALS = {
    "tau": (0, math.inf),
    "length_penalty": (-10, 10),
    "temperature": (0, 1000),
    "top_p": (0, 1),
    "repetition_penalty": (0.01, 100),
}


class Drafter(Protocol):
    def draft(self, batch: list[Any], limits: list[int]) -> Iterable[list[int]]:
        """For each sequence, which has `source_ids` and `tokens`, at most `limit` tokens to follow those."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """`None` leaves a choice to the checkpoint, or for `block_size`, to the drafter."""

    drafter: str | Drafter = "auto"
    block_size: int | None = None
    beta: int = 1
    tau: float = 1.0
    preset: str | None = None  # beta and tau, as `calibrate` stored them under this name
    max_new_tokens: int | None = None
    min_new_tokens: int | None = None
    source_lang: str | None = None
    target_lang: str | None = None
    task: str | None = None  # another of the checkpoint's tasks than the bundle's own, with its rules
    prefix: str | None = None  # before each input, in place of the bundle's task
    protect: bool = False  # placeholders, tags, URLs, addresses and emoji come through unchanged
    truncate: bool = False
    split_sentences: bool = False
    pretokenized: bool = False  # fairseq: skip word tokenisation and detokenisation, but not BPE
    batch_size: int = 8
    batch_tokens: int = 8192  # rows times the longest source; a lone row may exceed it
    num_beams: int | Literal["auto"] = 1
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None
    num_hypotheses: int = 1
    do_sample: bool = False  # at a temperature of 1, unless one is given
    temperature: float = 0.0
    top_k: int | None = None  # these two cut nothing by default
    top_p: float | None = None
    seed: int | None = None
    target_prefix: str | Sequence[str | None] | None = None  # for all inputs, or one for each
    no_repeat_ngram_size: int | None = None
    repetition_penalty: float | None = None
    bad_word: str | Sequence[str] = ()
    bad_words: InitVar[Sequence[str]] = ()  # vLLM's name for the same
    logprobs: bool = False
    top_logprobs: int = 0  # alternatives to give for each token, with `logprobs`

    def __post_init__(self, bad_words: Sequence[str]) -> None:
        object.__setattr__(
            self, "bad_word", _texts("bad_word", self.bad_word) + _texts("bad_word", bad_words)
        )
        if not isinstance(self.target_prefix, str | None):
            object.__setattr__(
                self, "target_prefix", _texts("target_prefix", self.target_prefix, blanks=True)
            )
        self._check_values()
        for is_wrong, reason in self._conflicts():
            if is_wrong:
                raise OptionError(Message(reason))

    @property
    def uses_beams(self) -> bool:
        return self.num_beams != 1

    @property
    def samples(self) -> bool:
        return bool(self.do_sample or self.temperature)

    def _check_values(self) -> None:
        if self.drafter not in DRAFTERS and not hasattr(self.drafter, "draft"):
            raise OptionError.unknown("drafter", self.drafter, DRAFTERS)
        if self.early_stopping not in (None, True, False, "never"):
            raise OptionError.unknown("early_stopping", self.early_stopping, ("true", "false", "never"))
        if not (self.prefix is None or (isinstance(self.prefix, str) and len(self.prefix) <= _MAX_PREFIX)):
            shown = str(self.prefix)[:_MAX_WORD]
            raise OptionError.invalid("prefix", shown, f"Give text of at most {_MAX_PREFIX} characters")
        for name, (low, high) in (_COUNTS | _REALS).items():
            value = getattr(self, name)
            is_unset = value is None and (getattr(Options, name) is None or name == "temperature")
            if is_unset or (name == "num_beams" and value == "auto"):
                continue
            if name in _COUNTS:
                require_count(name, value, int(low))
            elif not (isinstance(value, Real) and value >= low):  # type: ignore[operator]
                raise OptionError.invalid(name, value, f"Give a number of at least {low}")
            if value > high:
                raise OptionError.invalid(name, value, f"Give at most {high}")

    def _conflicts(self) -> Iterable[tuple[object, str]]:
        """The first option that a reason names is the error's field."""
        is_relaxed = self.beta > 1 or self.preset is not None
        yield (
            self.preset is not None
            and (self.beta, self.tau, self.block_size, self.drafter) != (1, 1, None, "auto"),
            "A {preset} holds only as it was measured. Leave out {beta}, {tau}, {block_size} and {drafter}.",
        )
        yield (
            (self.min_new_tokens or 0) > (self.max_new_tokens or math.inf),
            "{min_new_tokens} is above {max_new_tokens}. Lower one or raise the other.",
        )
        yield (
            self.uses_beams and self.samples,
            "{num_beams} searches for the best output, and {temperature} draws a random one. Leave one out.",
        )
        yield (
            is_relaxed and (self.uses_beams or self.samples),
            "{beta} above 1 and {preset} relax greedy decoding alone. Leave them out for beams and sampling.",
        )
        for name in ("length_penalty", "early_stopping"):
            yield (
                getattr(self, name) is not None and not self.uses_beams,
                f"{{{name}}} is a setting of beam search. Give {{num_beams}} too, or leave it out.",
            )
        for name, neutral in (("top_k", (None, 0)), ("top_p", (None, 1))):
            yield (
                getattr(self, name) not in neutral and not self.samples,
                f"{{{name}}} is a setting of sampling. Give a {{temperature}} above 0 too, or leave it out.",
            )
        yield (
            isinstance(self.num_beams, int) and self.num_hypotheses > self.num_beams and not self.samples,
            "{num_hypotheses} is above {num_beams}. Give as many beams, or a {temperature} to sample.",
        )
        for name, is_given in (
            ("num_hypotheses", self.num_hypotheses > 1),
            ("target_prefix", self.target_prefix),
        ):
            yield (
                is_given and self.split_sentences,
                f"{{{name}}} is for a whole output, and {{split_sentences}} decodes several. Leave one out.",
            )
        yield (
            self.task is not None and self.prefix is not None,
            "{task} sets its own prefix. Give {task} or {prefix}, not both.",
        )
        yield (
            self.protect and self.target_prefix,
            "{protect} may move spans, and {target_prefix} fixes the output's start. Leave one out.",
        )
        yield self.top_logprobs and not self.logprobs, "{top_logprobs} adds to {logprobs}. Give that too."


def without_cutoffs_at_zero(given: dict[str, Any]) -> dict[str, Any]:
    """A caller who says that the temperature is 0 asks for greedy decoding, whatever else is sent along."""
    is_greedy = given.get("temperature") == 0 and not given.get("do_sample")
    return given | {"top_k": None, "top_p": None} if is_greedy else given


def require_count(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise OptionError.invalid(name, value, f"Give a whole number of at least {minimum}")


def _is_word(text: str) -> bool:
    return 0 < len(text.strip()) <= _MAX_WORD and text.isprintable()


def _texts(name: str, given: object, *, blanks: bool = False) -> tuple[str, ...]:
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    texts = tuple("" if text is None else text for text in items)
    if wrong := [text for text in texts if not isinstance(text, str) or not (blanks or _is_word(text))]:
        limit = "" if blanks else f", each of 1 to {_MAX_WORD} characters"
        raise OptionError.invalid(name, str(wrong[0])[:_MAX_WORD], f"Give text, or a list of texts{limit}")
    return texts  # type: ignore[return-value]
