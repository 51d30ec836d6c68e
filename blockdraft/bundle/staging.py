"""Writing a bundle so that, whenever the writer dies, readers find the old one or the new one.

Files are named after their content, so a new bundle's files can sit beside an old one's. Replacing the
manifest is then the single step that switches from one to the other.
"""

import logging
import os
import re
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from blockdraft.bundle.folder import MANIFEST, Bundle, checksum
from blockdraft.bundle.formats import RETIRED_FILE
from blockdraft.bundle.manifest import File, Manifest
from blockdraft.errors import BundleError

logger = logging.getLogger(__name__)

_EARLIER_DRAFTERS = "earlier-drafters"
_CONTENT_NAME = re.compile(
    rf"(drafter|(drafter-)?(encoder|decoder|weights|programs)|{RETIRED_FILE}|reranker"
    r"|tokenizer|vocabulary|merges|source|target)-[0-9a-f]{16}\.\w+"
)


class Staging:
    def __init__(self, folder: Path, destination: Path) -> None:
        self.folder = folder
        self.destination = destination

    def write(self, name: str, content: bytes) -> File:
        (self.folder / name).write_bytes(content)
        return self.adopt(name)

    def adopt(self, name: str) -> File:
        """Name a finished file of the staging folder after its content."""
        path = self.folder / name
        _flush_to_disk(path)
        digest = checksum(path)
        path = path.replace(path.with_stem(f"{path.stem}-{digest}"))
        return File(path.name, path.stat().st_size, digest)

    def preview(self, manifest: Manifest) -> Bundle:
        """Return the staging folder as a complete bundle, taking any missing files from the destination."""
        for file in manifest.files():
            if not (path := self.folder / file.name).exists():
                try:
                    path.hardlink_to(self.destination / file.name)
                except OSError:  # a file system without links
                    shutil.copyfile(self.destination / file.name, path)
                    _flush_to_disk(path)
        self._write_manifest(manifest)
        return Bundle(self.folder, manifest)

    def _write_manifest(self, manifest: Manifest) -> None:
        (self.folder / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
        _flush_to_disk(self.folder / MANIFEST)

    def publish(self, manifest: Manifest) -> None:
        """Switch the destination to `manifest`. Any of its files that was not staged must be there."""
        self._write_manifest(manifest)
        if not self.destination.exists():
            self.folder.rename(self.destination)
            return
        names = {file.name for file in manifest.files()}
        for name in [*names, MANIFEST]:
            if (self.folder / name).exists():
                (self.folder / name).replace(self.destination / name)
        for path in list(self.destination.iterdir()):
            if is_bundle_file(path) and path.name not in names:
                _retire(path)


@contextmanager
def staged(destination: Path) -> Iterator[Staging]:
    """Yield a private folder on the destination's file system. Only `publish` changes the bundle."""
    from filelock import FileLock, Timeout  # It takes megabytes, which decoding does not need.

    destination = destination.resolve()
    # Inside a folder that exists, since it may be a mount point, which a rename cannot cross.
    parent = destination if destination.is_dir() else destination.parent
    scratch = parent / f".{destination.name}.partial"
    try:
        _refuse_foreign(destination, scratch)
        scratch.mkdir(parents=True, exist_ok=True)
        lock = FileLock(scratch / "lock", timeout=0)
        lock.acquire()
        try:
            shutil.rmtree(scratch / "files", ignore_errors=True)  # left by a writer that was killed
            (scratch / "files").mkdir()
            yield Staging(scratch / "files", destination)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            lock.release()
    except Timeout as error:
        raise BundleError(f"Another process is writing {destination}. Wait for it to end.") from error
    except OSError as error:
        raise BundleError(
            f"Cannot write {destination}: {error.strerror}. Choose a writable folder with enough space."
        ) from error


def is_bundle_file(path: Path) -> bool:
    return _CONTENT_NAME.fullmatch(path.name) is not None


def belongs_to_bundle(path: Path) -> bool:
    is_named_so = path.name == MANIFEST or is_bundle_file(path)
    return is_named_so and path.exists() and any(map(is_bundle_file, path.parent.iterdir()))


def _retire(path: Path) -> None:
    """Delete a file that the bundle no longer names, unless it took training to make."""
    if path.suffix != ".safetensors":
        path.unlink()
        return
    (folder := path.with_name(_EARLIER_DRAFTERS)).mkdir(exist_ok=True)
    kept = path.replace(folder / path.name)
    command = shlex.join(["blockdraft", "attach", str(path.parent), str(kept)])
    logger.warning("The earlier trained drafter is kept in %s. To use it again: %s", folder, command)


def _refuse_foreign(destination: Path, scratch: Path) -> None:
    """The destination must be missing, an empty folder or a bundle, even a damaged one."""
    if not destination.exists():
        return
    if destination.is_dir():
        entries = [path for path in destination.iterdir() if path != scratch and path.name != "lost+found"]
        if not entries or any(map(is_bundle_file, entries)):
            return
    raise BundleError(f"{destination} exists and is not a bundle. Choose a new or empty folder.")


def _flush_to_disk(path: Path) -> None:
    with path.open("rb+") as stream:
        os.fsync(stream.fileno())
