"""Importing TensorRT, which is optional and slow to load."""

import importlib
import re
from typing import Any

from blockdraft.engines.names import MODULES
from blockdraft.errors import EngineError, summarise
from blockdraft.extras import install_command

_MIN_VERSION = (10, 15)  # the first with TensorScatter


def import_tensorrt(backend: str) -> Any:
    try:
        trt = importlib.import_module(MODULES[backend])
    except (ImportError, OSError) as error:
        raise EngineError(
            f"{backend} cannot be loaded: {summarise(error)}. Run: {install_command(backend)}"
        ) from error
    if backend == "tensorrt" and tuple(map(int, re.findall(r"\d+", trt.__version__))) < _MIN_VERSION:
        raise EngineError(f"TensorRT {trt.__version__} is too old. Install 10.15 or later.")
    return trt
