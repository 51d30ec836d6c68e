"""From what a user calls a model to a bundle. A checkpoint is exported into the user's cache once."""

import json
import logging
import os
import re
import subprocess
import sys
from itertools import chain
from pathlib import Path

import xxhash
from filelock import FileLock

from blockdraft.bundle.folder import Bundle
from blockdraft.errors import BundleError, CheckpointError, OptionError
from blockdraft.extras import require_extra

logger = logging.getLogger(__name__)

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def cache_folder() -> Path:
    if chosen := os.environ.get("BLOCKDRAFT_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "blockdraft"


def find_bundle(model: str | Path, *, task: str | None, prefix: str | None, precision: str) -> Bundle:
    path = Path(model)
    is_local = path.suffix == ".pt" or (path / "config.json").is_file()
    is_hub_id = isinstance(model, str) and not path.exists() and _HUB_ID.fullmatch(model)
    if Bundle.exists(path) or not (is_local or is_hub_id):
        bundle = Bundle.open(path)
        if task is not None or prefix is not None:
            raise OptionError(
                f"{model} is a bundle, whose task is fixed. Give --task or --prefix to `export`."
            )
        return bundle

    name = (
        str(path.resolve() if path.is_dir() else path.absolute())
        if is_local and path.exists()
        else str(model)
    )
    request = {"checkpoint": name, "task": task, "prefix": prefix, "precision": precision}
    # Local files are part of the key, so that a checkpoint saved again is exported again.
    files = [(it.name, it.stat().st_size, it.stat().st_mtime_ns) for it in _model_files(path)]
    key = xxhash.xxh3_64_hexdigest(json.dumps([request, files]).encode())
    destination = cache_folder() / f"{Path(name).name}-{key}"
    if not Bundle.exists(destination):
        try:
            with FileLock(cache_folder() / "locks" / key):
                if not Bundle.exists(destination):  # or another process exported it while we waited
                    _export_in_child(request | {"destination": str(destination)})
        except OSError as error:
            raise BundleError(
                f"Cannot write to {cache_folder()}: {error.strerror}. Set BLOCKDRAFT_CACHE to another folder."
            ) from error
    return Bundle.open(destination)


def _model_files(checkpoint: Path) -> list[Path]:
    if checkpoint.is_file():
        beside = (checkpoint.parent.glob(it) for it in ("dict*.txt", "bpe*", "*.bpe", "*code*"))
        return sorted({checkpoint}.union(it for it in chain(*beside) if it.is_file()))
    patterns = ("*.json", "*.safetensors", "*.bin", "*.model", "*.spm", "merges.txt")
    return sorted(it for it in chain(*map(checkpoint.glob, patterns)) if it.is_file())


def _export_in_child(request: dict[str, str | None]) -> None:
    """A process of its own, so that torch and a second copy of the weights do not stay in this one."""
    require_extra("cpu", "export")
    settings = json.dumps(request | {"log_level": logger.getEffectiveLevel()})
    command = [sys.executable, "-P", "-m", "blockdraft.export", settings]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as child:
        try:
            refusal, _ = child.communicate()
        except BaseException:
            child.terminate()
            child.wait()
            raise
    if child.returncode:
        raise CheckpointError(
            refusal.strip()
            or f"The export of {request['checkpoint']} ended with status {child.returncode}. "
            "It needs memory of about three times the checkpoint's size."
        )
