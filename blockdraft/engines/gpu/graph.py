"""What the GPU engine needs from TensorRT or from ONNX Runtime's CUDA provider: one graph to run."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from blockdraft.engines.base import Graph


class DeviceArray(NamedTuple):
    """Contiguous memory on the GPU."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def rows(self, start: int, stop: int) -> "DeviceArray":
        assert 0 <= start <= stop <= self.shape[0]
        address = self.address + start * (self.nbytes // self.shape[0])
        return DeviceArray(address, (stop - start, *self.shape[1:]), self.dtype)

    def view(self, shape: tuple[int, ...]) -> "DeviceArray":
        """Return the start of the same memory, in another shape."""
        assert math.prod(shape) <= math.prod(self.shape)
        return DeviceArray(self.address, shape, self.dtype)


@dataclass(frozen=True, eq=False)
class Binding:
    """A device buffer for each of a graph's tensors. The caller keeps one for each shape."""

    arrays: dict[str, DeviceArray]


Enqueue = Callable[[Binding], None]
Work = Callable[[Enqueue], None]  # It queues copies and runs on the stream. Repeating it changes nothing.


class CudaGraph(NamedTuple):
    launch: Callable[[], None]
    destroy: Callable[[], None]


class DeviceGraph(Graph, Protocol):
    """The caller owns every buffer, and an output may share its buffer with an input."""

    def run(self, work: Work) -> None:
        """Queue the work, launching each kernel from the host."""

    def capture(self, work: Work) -> CudaGraph:
        """Queue the work, and return a CUDA graph that replays it."""
