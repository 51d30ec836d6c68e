"""Decoding options, checked when they are made."""

from dataclasses import dataclass
from numbers import Integral, Real

from blockdraft.errors import OptionError
from blockdraft.runtime.drafting.base import Drafter

DRAFTERS = ("auto", "none", "copy", "model")
MAX_BLOCK_SIZE = 256
MAX_CHARACTERS = 200_000  # of one input; tokenising takes time and memory in proportion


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
        if self.num_beams != 1 or self.do_sample or self.temperature:
            wish = "beam search" if self.num_beams != 1 else "sampling"
            raise OptionError(f"Blockdraft's decoding is greedy and cannot do {wish}. Leave that option out.")
        if self.drafter not in DRAFTERS and not hasattr(self.drafter, "draft"):
            raise OptionError(f"There is no drafter {self.drafter!r}. Choose from: {', '.join(DRAFTERS)}.")
        for name in ("beta", "batch_size", "batch_tokens"):
            require_count(name, getattr(self, name))
        for name, least in (("block_size", 1), ("max_new_tokens", 1), ("min_new_tokens", 0)):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), least)
        if (self.block_size or 0) > MAX_BLOCK_SIZE:
            raise OptionError(f"--block-size is {self.block_size}. Give at most {MAX_BLOCK_SIZE}.")
        if not (isinstance(self.tau, Real) and self.tau >= 0):
            raise OptionError(f"--tau is {self.tau!r}. Give a number of at least 0.")
        if self.preset is not None and (self.beta, self.tau, self.block_size, self.drafter) != (
            1,
            1,
            None,
            "auto",
        ):
            raise OptionError(
                "A preset holds only as it was measured. Leave out --beta, --tau, --block-size and --drafter."
            )
        if self.max_new_tokens is not None and (self.min_new_tokens or 0) > self.max_new_tokens:
            raise OptionError("--min-new-tokens is above --max-new-tokens. Lower one or raise the other.")


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise OptionError(
            f"--{name.replace('_', '-')} is {value!r}. Give a whole number of at least {least}."
        )
