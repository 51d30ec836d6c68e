"""Choosing a backend."""

from pathlib import Path

from blockdraft.engines.base import Engine
from blockdraft.errors import EngineError, require_extra

BACKENDS = ("auto", "cpu", "cuda", "tensorrt", "tensorrt-rtx")


def choose_backend(backend: str) -> str:
    if backend not in ("auto", "cpu"):
        cause = "is not available in this release" if backend in BACKENDS else "does not exist"
        raise EngineError(f"The backend {backend!r} {cause}. Use --backend cpu.")
    require_extra("cpu")
    return "cpu"


def open_engine(graph: Path, threads: int) -> Engine:
    from blockdraft.engines.onnx_runtime import OnnxRuntimeEngine  # an optional dependency

    return OnnxRuntimeEngine(graph, threads)
