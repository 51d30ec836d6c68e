"""Opening a bundle and checking that its files are intact."""

import shlex
from dataclasses import dataclass
from pathlib import Path

import msgspec
import xxhash

from blockdraft.bundle.formats import decode_manifest
from blockdraft.bundle.manifest import File, Manifest
from blockdraft.errors import BundleError

MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @staticmethod
    def exists(folder: Path) -> bool:
        return (folder / MANIFEST).is_file()

    @classmethod
    def open(cls, folder: str | Path) -> "Bundle":
        folder = Path(folder)
        if not cls.exists(folder):
            cause = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
            raise BundleError(
                f"{folder} is not a bundle: {cause}. Make one with `blockdraft export CHECKPOINT -o BUNDLE`."
            )
        try:
            return cls(folder, decode_manifest((folder / MANIFEST).read_bytes(), folder))
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise _damaged(folder, f"{MANIFEST} cannot be read ({error})") from error

    @property
    def upgrade_command(self) -> str:
        return f"blockdraft upgrade {shlex.quote(str(self.folder))}"

    def damaged(self, cause: str) -> BundleError:
        return _damaged(self.folder, cause)

    def verified(self, file: File) -> Path:
        """Return the file's path, once its content is known to be what export wrote."""
        path = self.folder / file.name
        try:
            if (size := path.stat().st_size) != file.size:
                raise self.damaged(f"{file.name} has {size:,} bytes instead of {file.size:,}")
            if checksum(path) != file.xxh3:
                raise self.damaged(f"{file.name} does not match its checksum")
        except OSError as error:
            raise self.damaged(f"{file.name} cannot be read ({error.strerror})") from error
        return path


def checksum(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb") as stream:
        while chunk := stream.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def _damaged(folder: Path, cause: str) -> BundleError:
    return BundleError(f"The bundle {folder} is damaged: {cause}. Delete it, then copy or export it again.")
