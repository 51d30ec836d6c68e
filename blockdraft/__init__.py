"""Speculative decoding for encoder-decoder models."""

from blockdraft.errors import BlockdraftError
from blockdraft.runtime.generator import Generator
from blockdraft.runtime.options import Options
from blockdraft.runtime.results import Chunk, Result

__all__ = ["BlockdraftError", "Chunk", "Generator", "Options", "Result"]
