"""Running TensorRT engines on a device's stream."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from blockdraft.engines.gpu.cuda import Device
from blockdraft.engines.gpu.driver import installation_advice
from blockdraft.engines.gpu.graph import Binding, CudaGraph, DeviceArray, Work
from blockdraft.engines.tensorrt.library import import_tensorrt
from blockdraft.engines.tensorrt.log import runtime_errors, trt_logger
from blockdraft.engines.tensorrt.runtime_cache import RuntimeCache
from blockdraft.engines.tensorrt.store import Record, Store
from blockdraft.errors import EngineError


class TensorRTGraph:
    """A CUDA graph keeps a context for each of its bindings. All uncaptured runs share one."""

    def __init__(
        self,
        trt: Any,
        engine: Any,
        record: Record,
        device: Device,
        scratch: DeviceArray,
        kernels: Path | None,
    ) -> None:
        """`kernels` is the file of TensorRT-RTX's runtime cache."""
        self.inputs, self.outputs = record.inputs, record.outputs
        self._engine, self._device, self._scratch = engine, device, scratch
        self._config = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._shared: _Context | None = None
        self._cache: RuntimeCache | None = None
        device.on_close(self._release)
        if kernels is not None:
            strategy, self._config = self._config, engine.create_runtime_config()
            _require(self._config is not None, "make a runtime configuration")
            self._config.set_execution_context_allocation_strategy(strategy)
            # By default a shape starts on fallback kernels, which a CUDA graph would keep for ever.
            eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            self._config.dynamic_shapes_kernel_specialization_strategy = eager
            self._cache = RuntimeCache(self._config, kernels)
        self._shared = self._new_context()

    def run(self, work: Work) -> None:
        assert self._shared is not None
        work(self._shared.enqueue)

    def capture(self, work: Work) -> CudaGraph:
        contexts = defaultdict[Binding, _Context](self._new_context)

        def queue() -> None:
            work(lambda binding: contexts[binding].enqueue(binding))

        def destroy() -> None:
            graph.destroy()
            contexts.clear()

        try:
            try:
                queue()  # a context's first run does work that cannot be captured
            finally:
                self._device.synchronise()
            if self._cache is not None:
                self._cache.save(when_due=True)
            if not all(context.is_capturable for context in contexts.values()):
                raise EngineError(
                    "TensorRT would allocate memory during the capture. Build the engines again"
                )
            graph = self._device.capture(queue)
        except BaseException:  # or the traceback would keep them longer than their engine
            for context in contexts.values():
                context.release()
            raise
        return CudaGraph(graph.launch, destroy)

    def _new_context(self) -> "_Context":
        context = self._engine.create_execution_context(self._config)
        _require(context is not None, "make an execution context")
        context.set_device_memory(self._scratch.address, self._scratch.nbytes)
        return _Context(context, set(self.inputs), self._device.stream)

    def _release(self) -> None:
        """Contexts must go before their configuration, that before its cache, and all before the engine."""
        if self._shared is not None:
            self._shared.release()
        if self._cache is not None:
            self._cache.save()
        self._config = None
        self._cache = None
        self._engine = None


class _Context:
    def __init__(self, context: Any, inputs: set[str], stream: int) -> None:
        self._context, self._inputs, self._stream = context, inputs, stream
        self._bound: dict[str, DeviceArray] = {}

    @property
    def is_capturable(self) -> bool:
        """Only TensorRT-RTX can tell."""
        can_tell = hasattr(self._context, "is_stream_capturable")
        return not can_tell or bool(self._context.is_stream_capturable(self._stream))

    def enqueue(self, binding: Binding) -> None:
        for name, array in binding.arrays.items():
            if self._bound.get(name) != array:
                if name in self._inputs:
                    is_set = self._context.set_input_shape(name, array.shape)
                    _require(is_set, f"give {name} the shape {array.shape}")
                _require(self._context.set_tensor_address(name, array.address), f"bind {name}")
                self._bound[name] = array
        _require(self._context.execute_async_v3(self._stream), "run")

    def release(self) -> None:
        self._context = None


def load_engines(store: Store, records: dict[Path, Record], device: Device) -> list[TensorRTGraph]:
    """They take turns on one stream, so one scratch buffer serves them all."""
    trt, is_rtx = import_tensorrt(store.backend), store.backend == "tensorrt-rtx"
    try:
        owners = [trt.Runtime(trt_logger(trt))]  # It must outlive the engines.
    except TypeError as error:  # The bindings raise this when TensorRT makes no object.
        raise EngineError(
            f"{store.backend} cannot start: {runtime_errors()}. {installation_advice(store.backend)}"
        ) from error
    device.on_close(owners.clear)
    engines = {path: owners[0].deserialize_cuda_engine(path.read_bytes()) for path in records}
    if failed := [path for path, engine in engines.items() if engine is None]:
        cards = " (an RTX card of the 30 series or later)" * is_rtx
        raise store.refusal(
            f"{store.backend} cannot load {failed[0]}: {runtime_errors()}. {device.name} may be full, or "
            f"not a GPU that it supports{cards}. If it is neither, delete the engine"
        )
    scratch = device.allocate(
        (max(1, *(engine.device_memory_size_v2 for engine in engines.values())),), "uint8"
    )
    kernels = {path: store.runtime_cache(path, device.name) for path in records if is_rtx}
    return [
        TensorRTGraph(trt, engines[path], record, device, scratch, kernels.get(path))
        for path, record in records.items()
    ]


def _require(succeeded: bool, action: str) -> None:
    if not succeeded:
        raise EngineError(
            f"TensorRT could not {action}: {runtime_errors()}. Free GPU memory, or build again."
        )
