"""Training options are checked when they are made. `docs/drafters.md` describes them."""

from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from blockdraft.errors import OptionError
from blockdraft.export.trained_drafter import Kind
from blockdraft.options import Options, require_count
from blockdraft.training.recipe import HEAD_SIZE, Recipe


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    kind: Kind | None = None  # The default is `block` on a GPU or with `own_encoder`, and otherwise `step`.
    minutes: float = 45
    epochs: float = 40
    block_size: int = 8
    width: int = Recipe.width
    layers: int = Recipe.layers
    own_encoder: bool = False
    checkpoint: str | None = None  # An own encoder starts from this, if the bundle's origin has moved.
    source_lang: str | None = None
    target_lang: str | None = None
    pretokenized: bool = False
    language: str | None = None
    translate: bool = False
    prompt: str | None = None
    fresh: bool = False
    replace: bool = False
    device: str = "auto"
    threads: int | None = None
    work_dir: Path | None = None

    def __post_init__(self) -> None:
        if self.kind not in (None, *get_args(Kind)):
            raise OptionError.unknown("kind", self.kind, get_args(Kind))
        for name in ("minutes", "epochs"):
            if not 0 < getattr(self, name) < float("inf"):
                raise OptionError.invalid(name, getattr(self, name), "Give a number above 0")
        require_count("width", self.width, 8192)
        require_count("layers", self.layers, 128)
        if self.width % HEAD_SIZE:
            raise OptionError.invalid("width", self.width, f"Give a multiple of {HEAD_SIZE}")
        self.decoding()

    def design(self) -> str:
        """Name the architecture. Snapshots are stored under this name."""
        return f"{self.kind}-{self.layers}x{self.width}{'-own-encoder' * self.own_encoder}"

    def decoding(self, *, speech: bool = False) -> Options:
        """Return the options with which the verifier decodes the training inputs."""
        shared = (
            "block_size",
            "source_lang",
            "target_lang",
            "pretokenized",
            "language",
            "translate",
            "prompt",
        )
        return Options(raw=not speech, truncate=not speech, **{name: getattr(self, name) for name in shared})
