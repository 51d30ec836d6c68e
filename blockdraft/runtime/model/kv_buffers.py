"""KV buffers on the host, which are resized as rows come and grow."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray


class KVBuffers:
    """Named buffers [rows, heads, ., .] that share a row count and a length.

    Attention masks whatever lies past a row's length. That hides any finite value but not NaN or infinity,
    so storage starts as zeros and a row that failed is wiped.
    """

    def __init__(self, length_axes: dict[str, int], heads: int, head_size: int, dtype: str) -> None:
        self._length_axes = length_axes
        self._heads, self._head_size, self._dtype = heads, head_size, dtype
        self._storage = {name: np.zeros(0, dtype) for name in length_axes}
        self.arrays: dict[str, NDArray[Any]] = {}
        self.rows = self.length = 0

    def shape(self, name: str, rows: int, length: int) -> tuple[int, ...]:
        shape = [rows, self._heads, self._head_size]
        shape.insert(self._length_axes[name], length)
        return tuple(shape)

    def resize(self, rows: int, length: int, live: int) -> None:
        """Keep the first `live` rows. With none to keep, storage that is large enough is used again."""
        for name in self._length_axes:  # one at a time, so that the cache is never held twice
            shape = self.shape(name, rows, length)
            size = math.prod(shape)
            if live or size > self._storage[name].size:
                self._storage[name] = np.zeros(size, self._dtype)
            resized = self._storage[name][:size].reshape(shape)
            if live:
                kept = _corner(self.shape(name, live, min(length, self.length)))
                resized[kept] = self.arrays[name][kept]
            self.arrays[name] = resized
        self.rows, self.length = rows, length

    def window(self, rows: range, length: int) -> dict[str, NDArray[Any]]:
        """Views of the first `length` positions of some rows."""
        return {
            name: array[rows.start :][_corner(self.shape(name, len(rows), length))]
            for name, array in self.arrays.items()
        }


def _corner(shape: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(map(slice, shape))
