"""Moving tensors between host and device, by way of pinned memory."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from blockdraft.bundle.contract import Tensor
from blockdraft.engines.gpu.cuda import Device
from blockdraft.engines.gpu.graph import DeviceArray

_ALIGNMENT = 256  # that TensorRT needs


class Packed(NamedTuple):
    """Tensors laid back to back, so that one copy moves them all. The host has a slot for each step."""

    device: DeviceArray  # [bytes]
    pinned: NDArray[np.uint8]  # [slots, bytes]
    on_device: dict[str, DeviceArray]
    on_host: dict[str, NDArray[Any]]  # [slots, *shape]


class PackedBuffer:
    """Room for some tensors at their largest, on the device and in pinned memory."""

    def __init__(self, device: Device, tensors: dict[str, Tensor], axes: dict[str, int], slots: int) -> None:
        self._tensors = tensors
        size = max(sum(_aligned_bytes(tensor, axes) for tensor in tensors.values()), _ALIGNMENT)
        self._memory = device.allocate((size,), np.uint8)
        self._pinned = device.allocate_pinned(slots * size).reshape(slots, size)

    def laid_out(self, axes: Mapping[str, int]) -> Packed:
        on_device, on_host, start = {}, {}, 0
        for name, tensor in self._tensors.items():
            array = DeviceArray(self._memory.address + start, tensor.sized(axes), np.dtype(tensor.dtype))
            flat = self._pinned[:, start : start + array.nbytes].view(array.dtype)
            on_device[name], on_host[name] = array, flat.reshape(-1, *array.shape)
            start += _aligned_bytes(tensor, axes)
        return Packed(self._memory.view((start,)), self._pinned[:, :start], on_device, on_host)


def write_padded(target: NDArray[Any], values: NDArray[Any]) -> None:
    """An axis that is too short repeats its last item, which every graph takes as padding."""
    for axis, indices in _padding(values.shape, target.shape):
        values = values.take(indices, axis)
    target[...] = values if values.size else 0


def read_leading(target: NDArray[Any], values: NDArray[Any]) -> None:
    target[...] = values[tuple(map(slice, target.shape))]


@lru_cache(1024)
def _padding(shape: tuple[int, ...], wanted: tuple[int, ...]) -> list[tuple[int, NDArray[np.intp]]]:
    """An axis of one is left to broadcasting."""
    sizes = enumerate(zip(shape, wanted, strict=True))
    return [(axis, np.minimum(np.arange(room), size - 1)) for axis, (size, room) in sizes if 1 < size < room]


def _aligned_bytes(tensor: Tensor, axes: Mapping[str, int]) -> int:
    size = math.prod(tensor.sized(axes)) * np.dtype(tensor.dtype).itemsize
    return size + -size % _ALIGNMENT
