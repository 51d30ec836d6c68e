"""Reading a bundle's weights so that a loaded model does not depend on its files.

A file is never mapped in place: cutting it, as `cp` does before it writes, would kill the process.
"""

import math
import mmap
import os
import tempfile
import weakref
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import File
from blockdraft.bundle.program import Weight

_CHUNK_BYTES = 1 << 20


class Snapshot(NamedTuple):
    mapping: mmap.mmap
    descriptor: int  # The mapped file stays open for as long as the mapping lives.


class WeightFile:
    """It stays open, so weights can still be read once a new export has removed it."""

    def __init__(self, bundle: Bundle, file: File) -> None:
        self._bundle, self.file = bundle, file
        self._stream = bundle.verified(file).open("rb", buffering=0)
        weakref.finalize(self, self._stream.close)
        self._stamp, self._kept = self._current_stamp(), dict[Weight, NDArray[Any]]()
        self.snapshots: dict[int, Snapshot] = {}  # The key is the offset of what each one copies.

    def array(self, weight: Weight, *, lasting: bool) -> NDArray[Any]:
        """Return a copy of the weight. A `lasting` one is made once, since layers may share it."""
        if weight in self._kept:
            return self._kept[weight]
        content = (self.snapshot if lasting else self._read)(weight.offset, self._extent(weight))
        array: NDArray[Any] = np.ndarray(weight.shape, weight.dtype, content, 0, weight.strides)
        return self._kept.setdefault(weight, array) if lasting else array

    def snapshot(self, start: int, size: int) -> mmap.mmap | NDArray[np.uint8]:
        """Map a nameless temporary copy, so that only the pages that are used become resident."""
        with suppress(OSError), ExitStack() as on_failure:
            copy = on_failure.enter_context(tempfile.TemporaryFile())
            for at in range(0, size, _CHUNK_BYTES):
                copy.write(self._read(start + at, min(_CHUNK_BYTES, size - at)).data)
            copy.flush()
            mapping = mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)
            weakref.finalize(mapping, on_failure.pop_all().close).atexit = False
            self.snapshots[start] = Snapshot(mapping, copy.fileno())
            return mapping
        return self._read(start, size)  # There is no room for a temporary file.

    def page_out(self) -> None:
        """Call this once weights have been packed, or they would count as resident twice."""
        for mapping, _ in self.snapshots.values() if hasattr(mmap, "MADV_DONTNEED") else ():
            mapping.madvise(mmap.MADV_DONTNEED)

    def require_unchanged(self) -> None:
        """Call this after reading. The file may have been written again, with or without a change."""
        if self._current_stamp() != self._stamp:
            self._bundle.verified(self.file)

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._stream.fileno())
        return status.st_size, status.st_mtime_ns

    def _extent(self, weight: Weight) -> int:
        """Return the bytes that a weight spans, in Python's integers, since NumPy's own sum can overflow."""
        item, axes = np.dtype(weight.dtype).itemsize, list(zip(weight.shape, weight.strides, strict=True))
        size = item + sum((length - 1) * stride for length, stride in axes)
        is_forward = all(length > 0 and 0 <= stride <= self.file.size for length, stride in axes)
        if not (is_forward and 0 <= weight.offset <= self.file.size - size):
            raise ValueError("a weight lies outside its file")
        if item * math.prod(weight.shape) > size:
            raise ValueError("a weight overlaps itself")
        return size

    def _read(self, start: int, size: int) -> NDArray[np.uint8]:
        content, done = np.empty(size, np.uint8), 0
        while done < size:  # One call reads at most 2 GB.
            if not (count := self._read_into(content[done:].data, start + done)):
                raise self._bundle.damaged(f"{self.file.name} was cut while it was being read")
            done += count
        return content

    def _read_into(self, buffer: memoryview, start: int) -> int:
        if hasattr(os, "preadv"):  # It leaves the file's position alone, which forked processes share.
            return os.preadv(self._stream.fileno(), [buffer], start)
        self._stream.seek(start)
        return self._stream.readinto(buffer)
