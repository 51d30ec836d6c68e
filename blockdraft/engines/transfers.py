"""Small arrays between host and device, by way of one pinned buffer."""

from typing import Any

from numpy.typing import NDArray

from blockdraft.engines.base import DeviceArray
from blockdraft.engines.cuda import Device

_ALIGNMENT = 16


class Transfers:
    """Copies are asynchronous, so each gets its own part of the buffer until `finish` has waited for them."""

    def __init__(self, device: Device, size: int) -> None:
        self._device, self._pinned = device, device.allocate_pinned(size)
        self._used = 0
        self._pending: list[tuple[NDArray[Any], NDArray[Any]]] = []

    def send(self, target: DeviceArray, values: NDArray[Any]) -> None:
        """An axis that is too short repeats its last item, which every graph takes as padding."""
        pinned = self._take(target)
        pinned[_leading_slices(values)] = values
        for axis, size in enumerate(values.shape):
            before = (slice(None),) * axis
            pinned[(*before, slice(size, None))] = pinned[(*before, slice(size - 1, size))]
        self._device.upload(target, pinned)

    def fetch(self, target: NDArray[Any], source: DeviceArray) -> None:
        """`target` holds the leading slice of `source` once `finish` returns."""
        pinned = self._take(source)
        self._device.download(pinned, source)
        self._pending.append((target, pinned))

    def finish(self) -> None:
        self._device.synchronise()
        for target, pinned in self._pending:
            target[...] = pinned[_leading_slices(target)]
        self._used, self._pending = 0, []

    def _take(self, like: DeviceArray) -> NDArray[Any]:
        self._device.require_open()  # or the pinned memory is gone
        if self._used + like.nbytes > len(self._pinned):
            self.finish()
        start, self._used = self._used, self._used + like.nbytes + -like.nbytes % _ALIGNMENT
        return self._pinned[start : start + like.nbytes].view(like.dtype).reshape(like.shape)


def _leading_slices(array: NDArray[Any]) -> tuple[slice, ...]:
    return tuple(map(slice, array.shape))
