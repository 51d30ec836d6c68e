"""Safetensors files that a kill cannot leave half written."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save


def write_tensors(
    path: Path, arrays: Mapping[str, NDArray[Any]], metadata: dict[str, str] | None = None
) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as stream:
        stream.write(save({name: np.asarray(array, order="C") for name, array in arrays.items()}, metadata))
        stream.flush()
        os.fsync(stream.fileno())
    partial.replace(path)
