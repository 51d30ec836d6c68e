"""From what a user calls a model to a bundle. A checkpoint is exported into the user's cache once."""

import json
import logging
import os
import re
import subprocess
import sys
from itertools import chain
from pathlib import Path

import platformdirs
import xxhash

from blockdraft.bundle.contract import FORMAT_VERSION
from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.tasks import NO_TASK, for_task
from blockdraft.errors import BundleError, CheckpointError
from blockdraft.extras import require_extra
from blockdraft.options import Options

logger = logging.getLogger(__name__)

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def cache_folder() -> Path:
    return Path(os.environ.get("BLOCKDRAFT_CACHE") or platformdirs.user_cache_dir("blockdraft", False))


def find_bundle(model: str | Path, *, task: str | None, prefix: str | None, precision: str) -> Bundle:
    path = Path(model)
    is_local = path.suffix == ".pt" or any(
        (path / name).is_file() for name in ("config.json", "adapter_config.json")
    )
    is_hub_id = isinstance(model, str) and not path.exists() and _HUB_ID.fullmatch(model)
    if Bundle.exists(path) or not (is_local or is_hub_id):
        return for_task(Bundle.open(path), task, prefix)
    Options(task=task, prefix=prefix)  # refused before the export
    name = (
        str(path.resolve() if path.is_dir() else path.absolute())
        if is_local and path.exists()
        else str(model)
    )
    request = {"checkpoint": name, "prefix": "", "precision": precision}  # one bundle for all tasks
    # Local files are part of the key, so that a checkpoint saved again is exported again.
    files = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in _model_files(path)]
    key = xxhash.xxh3_64_hexdigest(json.dumps([FORMAT_VERSION, request, files]).encode())
    destination = cache_folder() / f"{Path(name).name}-{key}"

    if not Bundle.exists(destination):
        from filelock import FileLock

        try:
            with FileLock(cache_folder() / "locks" / key):
                if not Bundle.exists(destination):  # or another process exported it while we waited
                    _export_in_child(request | {"destination": str(destination)})
        except OSError as error:
            raise BundleError(
                f"Cannot write to {cache_folder()}: {error.strerror}. Set BLOCKDRAFT_CACHE to another folder."
            ) from error
    bundle = for_task(Bundle.open(destination), task, prefix)
    if task is None and prefix is None and any(each.prefix for each in bundle.manifest.tasks.values()):
        logger.warning(NO_TASK, ", ".join(bundle.manifest.tasks))
    return bundle


def _model_files(checkpoint: Path) -> list[Path]:
    if checkpoint.is_file():
        beside = (checkpoint.parent.glob(name) for name in ("dict*.txt", "bpe*", "*.bpe", "*code*"))
        return sorted({checkpoint}.union(filter(Path.is_file, chain(*beside))))
    patterns = ("*.json", "*.safetensors", "*.bin", "*.model", "*.spm", "merges.txt")
    return sorted(filter(Path.is_file, chain(*map(checkpoint.glob, patterns))))


def _export_in_child(request: dict[str, str]) -> None:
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
    if not Bundle.exists(Path(request["destination"])):  # Its status also fails if nobody read its messages.
        raise CheckpointError(
            refusal.strip()
            or f"The export of {request['checkpoint']} ended with status {child.returncode}. "
            "It needs memory of about three times the checkpoint's size."
        )
