"""Finding the recordings in the folders that a user names."""

from collections.abc import Iterable
from pathlib import Path

from blockdraft.errors import FileError

_AUDIO = "aac ac3 aif aifc aiff amr ape au caf flac m4a m4b mka mp2 mp3 mpga oga ogg opus spx w64 wav wma wv"
_VIDEO = "3gp avi flv m2ts m4v mkv mov mp4 mpeg mpg mts mxf ogv ts webm wmv"
_SUFFIXES = frozenset(f".{name}" for name in f"{_AUDIO} {_VIDEO}".split())


def is_recording(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def list_recordings(paths: Iterable[str | Path]) -> list[Path]:
    """A file stands for itself, whatever its name, and a folder for its audio and video, in order."""
    found = []
    for path in map(Path, paths):
        if not path.is_dir():
            found.append(path)
            continue
        visible = (each for each in path.rglob("[!.]*") if each.is_file())
        if not (own := sorted(filter(is_recording, visible))):
            raise FileError(f"{path} holds no audio or video files. Name the files, or another folder.")
        found += own
    return found
