"""Running TensorRT engines on a device's stream."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from blockdraft.engines.base import Buffers, DeviceArray
from blockdraft.engines.cuda import Device
from blockdraft.engines.tensorrt.library import import_tensorrt
from blockdraft.engines.tensorrt.store import Record, Store
from blockdraft.errors import EngineError


class TensorRTEngine:
    """A warmed-up binding keeps a context and a CUDA graph of its own. All others share one context."""

    def __init__(self, trt: Any, engine: Any, record: Record, device: Device, scratch: DeviceArray) -> None:
        self.inputs, self.outputs = record.inputs, record.outputs
        self._trt, self._engine, self._device, self._scratch = trt, engine, device, scratch
        self._bound: dict[str, DeviceArray] = {}
        self._replays: dict[tuple[DeviceArray, ...], Callable[[], None]] = {}
        self._contexts: list[Any] = []
        device.on_close(self._release)
        self._add_context()
        self._applied: dict[str, DeviceArray] = {}  # the bindings that the shared context has

    def bind(self, inputs: Buffers, outputs: Buffers) -> None:
        for name, buffer in (*inputs.items(), *outputs.items()):
            assert isinstance(buffer, DeviceArray)
            self._bound[name] = buffer

    def run(self) -> None:
        if replay := self._replays.get(tuple(self._bound.values())):
            replay()
        else:
            self._apply_bindings(self._contexts[0], self._applied)
            self._enqueue(self._contexts[0])

    def warm_up(self) -> None:
        context = self._add_context()
        self._apply_bindings(context, {})
        self._enqueue(context)  # the first run of a shape does work that cannot be captured
        self._device.synchronise()
        # Only TensorRT-RTX has this method. It returns False if the run would allocate during the capture.
        if not hasattr(context, "is_stream_capturable") or context.is_stream_capturable(self._device.stream):
            self._replays[tuple(self._bound.values())] = self._device.capture(partial(self._enqueue, context))
        else:
            self._contexts.pop()

    def unbind(self) -> None:
        self._bound = {}

    def _add_context(self) -> Any:
        context = self._engine.create_execution_context(
            self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        _require(context is not None, "make an execution context")
        context.set_device_memory(self._scratch.address, self._scratch.nbytes)
        self._contexts.append(context)
        return context

    def _apply_bindings(self, context: Any, applied: dict[str, DeviceArray]) -> None:
        for name, buffer in self._bound.items():
            if applied.get(name) != buffer:
                if name in self.inputs:
                    _require(
                        context.set_input_shape(name, buffer.shape), f"give {name} the shape {buffer.shape}"
                    )
                _require(context.set_tensor_address(name, buffer.address), f"bind {name}")
                applied[name] = buffer

    def _enqueue(self, context: Any) -> None:
        _require(context.execute_async_v3(self._device.stream), "run")

    def _release(self) -> None:
        """Contexts must go before their engine."""
        self._replays.clear()
        self._contexts.clear()
        self._engine = None


def load_engines(store: Store, records: dict[Path, Record], device: Device) -> list[TensorRTEngine]:
    """They take turns on one stream, so one scratch buffer serves them all."""
    trt = import_tensorrt(store.backend)
    logger = trt.Logger(trt.Logger.ERROR)
    owners = [trt.Runtime(logger), logger]  # which must outlive the engines
    device.on_close(owners.clear)
    engines = {path: owners[0].deserialize_cuda_engine(path.read_bytes()) for path in records}
    if failed := [path for path, engine in engines.items() if engine is None]:
        raise store.refusal(
            f"{store.backend} cannot load {failed[0]}: the GPU may be full, or not one that it supports. "
            "If it is neither, delete the engine"
        )
    scratch = device.allocate(
        (max(1, *(engine.device_memory_size_v2 for engine in engines.values())),), "uint8"
    )
    return [TensorRTEngine(trt, engines[path], record, device, scratch) for path, record in records.items()]


def _require(succeeded: bool, action: str) -> None:
    if not succeeded:
        raise EngineError(
            f"TensorRT could not {action}; its log above says why. Free GPU memory, or build again."
        )
