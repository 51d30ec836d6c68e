"""The user's recordings are listed before any work, and then read a passage at a time."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import xxhash

from blockdraft.errors import InputError, TrainingError
from blockdraft.files.input_file import InputFile
from blockdraft.files.recordings import list_recordings
from blockdraft.speech.audio import Samples
from blockdraft.speech.windows import windows

logger = logging.getLogger(__name__)

_HELD_OUT_WINDOWS = 24
_PASSAGE_WINDOWS = 8  # These are decoded in a row, so that all but the first are prompted with earlier text.
_MAX_PASSAGES = 1000  # A recording has at most this many, which is over two days of speech.
_HASHED_BYTES = 1 << 16


@dataclass(frozen=True)
class Recordings:
    sources: InputFile
    paths: list[Path]  # These are the ones to train on.
    window: int
    digest: str
    held_out: list[Samples]

    @classmethod
    def survey(cls, sources: InputFile, window: int) -> "Recordings":
        """Hold out the recordings with the lowest hashes. The rest are shuffled by theirs."""
        if not Path(sources.path).is_dir():
            raise TrainingError(
                f"{sources} is not a folder. This model hears speech, so give a folder of recordings."
            )
        by_hash = dict(
            sorted((_hash(path), path) for path in list_recordings([sources.path]))
        )  # Copies count once.
        paths, held_out = list(by_hash.values()), list[Samples]()
        wanted = min(max(len(paths) // 10, 1), _HELD_OUT_WINDOWS)
        share = _HELD_OUT_WINDOWS // wanted
        while paths and wanted:
            held_out += (own := list(islice(_windows(paths.pop(0), window), share)))
            wanted -= bool(own)
        if not paths:
            raise TrainingError(
                f"{sources} has too few different recordings with sound to train on some and test on others. "
                "Give at least 2; a good drafter needs many hours."
            )
        return cls(sources, paths, window, xxhash.xxh3_64_hexdigest(repr(list(by_hash)).encode()), held_out)

    def progress(self, number: int) -> str:
        return f"{number // _MAX_PASSAGES:,} of {len(self.paths):,} recordings"

    def passages(self, after: int) -> Iterator[tuple[int, Samples]]:
        """Yield those whose numbers are above `after`. Numbers rise by recording, and then by passage."""
        for index, path in islice(enumerate(self.paths, 1), max(after // _MAX_PASSAGES - 1, 0), None):
            own = _windows(path, self.window)
            for number in range(index * _MAX_PASSAGES, (index + 1) * _MAX_PASSAGES):
                if not (parts := list(islice(own, _PASSAGE_WINDOWS))):
                    break
                if number > after:
                    yield number, np.concatenate(parts)


def _hash(path: Path) -> int:
    """The size and the middle of a file tell recordings apart, without reading hours of sound."""
    try:
        with path.open("rb") as file:
            file.seek(max((size := path.stat().st_size) - _HASHED_BYTES, 0) // 2)
            return xxhash.xxh3_64_intdigest(file.read(_HASHED_BYTES), seed=size)
    except OSError:
        return xxhash.xxh3_64_intdigest(bytes(path))  # It is named when its sound is read.


def _windows(path: Path, size: int) -> Iterator[Samples]:
    try:
        yield from windows(path, size)
    except InputError as error:
        logger.warning("%s is left out: %s", path, error)
