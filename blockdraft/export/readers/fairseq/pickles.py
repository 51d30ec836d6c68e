"""Opening a fairseq `.pt` file without importing or running anything that it names.

PyTorch's restricted unpickler does the reading. Each class or function outside its own short list is
answered with a stand-in that only holds data.
"""

import pickletools
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import torch

from blockdraft.errors import CheckpointError

_LEGACY_PICKLES = 4  # before PyTorch 1.6: a magic number, a version, system details, then the checkpoint
_PYTHON_2_NAMES = {"__builtin__.": "builtins.", "copy_reg.": "copyreg.", "builtins.long": "builtins.int"}


class _Inert:
    state: object = None

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state


def read_pickle(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """Return the weights and the model's settings."""
    try:
        stand_ins: list[Any] = [(_stand_in(name), name) for name in set(_named_globals(path))]
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
            content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # PyTorch's own advice would be to load it unsafely
        raise CheckpointError(
            f"Cannot read {path} as a fairseq checkpoint: it is damaged, of another format, or holds code, "
            "which is never run. Download it again, or give a checkpoint folder or a Hugging Face Hub id."
        ) from error
    content = _fields(content)
    weights = _fields(content.get("model"))
    configuration = _fields(content.get("cfg"))
    settings = _fields(content.get("args")) or _fields(configuration.get("task")) | _fields(
        configuration.get("model")
    )
    if not settings or not weights or not all(isinstance(value, torch.Tensor) for value in weights.values()):
        raise CheckpointError(
            f"{path} is not a fairseq checkpoint: it needs `model`, and `args` or `cfg`. "
            "For a transformers checkpoint, give its folder."
        )
    return weights, settings


def _stand_in(name: str) -> Callable[..., object]:
    return _empty_dict if name == "collections.defaultdict" else _Inert


def _empty_dict(*arguments: object) -> dict[object, object]:
    return {}


def _named_globals(path: Path) -> Iterator[str]:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            member = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(member) as pickled:
                yield from _globals_of(pickled)
    else:
        with path.open("rb") as stream:
            for _ in range(_LEGACY_PICKLES):
                yield from _globals_of(stream)


def _globals_of(stream: IO[bytes]) -> Iterator[str]:
    for opcode, argument, _ in pickletools.genops(stream):
        if opcode.name == "GLOBAL":
            name = str(argument).replace(" ", ".")
            for old, new in _PYTHON_2_NAMES.items():
                name = name.replace(old, new)
            yield name


def _fields(node: object) -> dict[str, Any]:
    """Convert a dictionary, a namespace or an omegaconf tree to a dictionary. Anything else is empty."""
    fields = _unwrapped(node)
    return {str(key): _unwrapped(value) for key, value in fields.items()} if isinstance(fields, dict) else {}


def _unwrapped(node: object) -> object:
    for _ in range(4):  # bounded, since a pickle can refer to itself
        if isinstance(node, _Inert):
            node = node.state
            if isinstance(node, dict):
                node = node.get("_content", node.get("_val", node))
    return node
