"""Importing TensorRT, which is optional and slow to load."""

import importlib
import re
from importlib.util import find_spec
from typing import Any

from blockdraft.engines.gpu.driver import installation_advice
from blockdraft.engines.names import MODULES
from blockdraft.errors import EngineError, summarise

_MIN_VERSION = (10, 15)  # the first with TensorScatter


def import_tensorrt(backend: str) -> Any:
    try:
        trt = importlib.import_module(MODULES[backend])
    except (ImportError, OSError) as error:
        raise EngineError(
            f"{backend} cannot be loaded: {summarise(error)}. {installation_advice(backend)}"
        ) from error
    if backend == "tensorrt" and as_numbers(trt.__version__) < _MIN_VERSION:
        raise EngineError(f"TensorRT {trt.__version__} is too old. Install 10.15 or later.")
    return trt


def as_numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def installed_tensorrt() -> str | None:
    return next((name for name, module in MODULES.items() if find_spec(module)), None)
