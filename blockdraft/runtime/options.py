"""Decoding options, checked when they are made."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Protocol

from blockdraft.errors import Message, OptionError

DRAFTERS = ("auto", "none", "copy", "model")
MAX_BLOCK_SIZE = 256
MAX_CHARACTERS = 200_000  # of one input; tokenising takes time and memory in proportion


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
    truncate: bool = False
    split_sentences: bool = False
    pretokenized: bool = False  # fairseq: skip word tokenisation and detokenisation, but not BPE
    batch_size: int = 8
    batch_tokens: int = 8192  # rows times the longest source; a lone row may exceed it
    # Present so that asking for them is refused with a reason.
    num_beams: int = 1
    do_sample: bool = False
    temperature: float = 0.0

    def __post_init__(self) -> None:
        for name, value in (("num_beams", 1), ("do_sample", False), ("temperature", 0)):
            if (getattr(self, name) or 0) != value:
                asked = "beam search" if name == "num_beams" else "sampling"
                raise OptionError(
                    f"Blockdraft's decoding is greedy and cannot do {asked}. Leave that option out.", name
                )
        if self.drafter not in DRAFTERS and not hasattr(self.drafter, "draft"):
            raise OptionError.unknown("drafter", self.drafter, DRAFTERS)
        for name in ("beta", "batch_size", "batch_tokens"):
            require_count(name, getattr(self, name))
        for name, minimum in (("block_size", 1), ("max_new_tokens", 1), ("min_new_tokens", 0)):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), minimum)
        if (self.block_size or 0) > MAX_BLOCK_SIZE:
            raise OptionError.invalid("block_size", self.block_size, f"Give at most {MAX_BLOCK_SIZE}")
        if not (isinstance(self.tau, Real) and self.tau >= 0):
            raise OptionError.invalid("tau", self.tau, "Give a number of at least 0")
        verification = self.beta, self.tau, self.block_size, self.drafter
        if self.preset is not None and verification != (1, 1, None, "auto"):
            reason = (
                "A preset holds only as it was measured. Leave out {beta}, {tau}, {block_size} and {drafter}."
            )
            raise OptionError(Message(reason), "preset")
        if self.max_new_tokens is not None and (self.min_new_tokens or 0) > self.max_new_tokens:
            raise OptionError(
                Message("{min_new_tokens} is above {max_new_tokens}. Lower one or raise the other.")
            )


def require_count(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise OptionError.invalid(name, value, f"Give a whole number of at least {minimum}")
