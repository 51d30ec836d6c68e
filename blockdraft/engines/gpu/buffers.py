"""The buffers of one graph on a GPU. They are allocated once, for the largest shape, and never move."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from blockdraft.bundle import contract
from blockdraft.engines.gpu.cuda import Device
from blockdraft.engines.gpu.graph import Binding, DeviceArray, DeviceGraph, Enqueue
from blockdraft.engines.gpu.transfers import Packed, PackedBuffer

# Like the KV caches, these do not cross the bus with every run.
_RESIDENT = {
    contract.ENCODER_STATES,
    contract.VERIFIER_STATES,
    contract.HIDDEN_STATES,
    contract.LOGITS,
    contract.ALIGNMENT,
    contract.ALL_LOGITS,
    contract.TOP_K,
}


@dataclass(frozen=True, eq=False)
class Shaped:
    """The buffers as one shape sees them."""

    device: Device
    binding: Binding
    inputs: Packed
    outputs: Packed

    @cached_property
    def first_inputs(self) -> list[tuple[str, NDArray[Any]]]:
        return [(name, slots[0]) for name, slots in self.inputs.on_host.items()]

    def work(self, enqueue: Enqueue, slot: int = 0, *, feeds_back: bool = False) -> None:
        """From pinned inputs to pinned outputs. If it `feeds_back`, it takes the last run's best tokens."""
        arrays = self.binding.arrays
        self.device.upload(self.inputs.device, self.inputs.pinned[slot])
        if feeds_back:
            self.device.copy(arrays[contract.TOKENS], arrays[contract.BEST_IDS], axis=1)
        enqueue(self.binding)
        if self.outputs.on_host:
            self.device.download(self.outputs.pinned[slot], self.outputs.device)


class GraphBuffers:
    def __init__(self, graph: DeviceGraph, device: Device, axes: dict[str, int], slots: int = 1) -> None:
        """The host holds the inputs and outputs of `slots` runs."""
        self._device, self._axes, self._tensors = device, axes, graph.inputs | graph.outputs
        self.resident: dict[str, DeviceArray] = {}
        for name, tensor in self._tensors.items():
            if name not in self.resident and (len(tensor.shape) == 4 or name in _RESIDENT):
                self.resident[name] = device.allocate(tensor.sized(axes), tensor.dtype)
                if contract.updated(name) in graph.outputs:
                    self.resident[contract.updated(name)] = self.resident[name]
        self._packed = [
            PackedBuffer(
                device, {name: side[name] for name in side if name not in self.resident}, axes, slots
            )
            for side in (graph.inputs, graph.outputs)
        ]
        self._shapes: dict[tuple[int, ...], Shaped] = {}

    def shaped(self, batch: int, source: int, block: int = 1, window: int = 1) -> Shaped:
        if (key := (batch, source, block, window)) not in self._shapes:
            axes = self._axes | {"batch": batch, "source": source, "block": block, "window": window}
            inputs, outputs = (buffer.laid_out(axes) for buffer in self._packed)
            views = {
                name: array.view(self._tensors[name].sized(axes)) for name, array in self.resident.items()
            }
            binding = Binding(inputs.on_device | outputs.on_device | views)
            self._shapes[key] = Shaped(self._device, binding, inputs, outputs)
        return self._shapes[key]
