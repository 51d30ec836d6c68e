"""Speculative decoding for encoder-decoder models."""

from typing import TYPE_CHECKING, Any

from blockdraft.errors import BlockdraftError
from blockdraft.options import Options
from blockdraft.results import Chunk, Result, Transcript

if TYPE_CHECKING:
    from blockdraft.generator import Generator

__all__ = ["BlockdraftError", "Chunk", "Generator", "Options", "Result", "Transcript"]


def __getattr__(name: str) -> Any:
    """`Generator` brings numpy with it, which `--help` should not wait for."""
    if name != "Generator":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from blockdraft.generator import Generator

    return Generator
