"""TensorRT's runtime, computing with ONNX Runtime on the bound addresses. An engine is its build job."""

import enum
import math
import weakref
from pathlib import Path

import msgspec
import numpy as np

from blockdraft.engines.onnx_runtime.session import CpuSession
from blockdraft.engines.tensorrt.build import BuildJob
from blockdraft.engines.tensorrt.compile import rewritten
from tests.doubles.cuda import require

ExecutionContextAllocationStrategy = enum.IntEnum("ExecutionContextAllocationStrategy", {"USER_MANAGED": 2})
DynamicShapesKernelSpecializationStrategy = enum.IntEnum(
    "DynamicShapesKernelSpecializationStrategy", {"LAZY": 0, "EAGER": 1}
)
THREADS = 1


def compile_at_once(job):
    """In place of `compile_in_child`."""
    Path(job.engine).write_bytes(msgspec.json.encode(job))
    return rewritten(job)[1]


class ILogger:
    Severity = enum.IntEnum("Severity", {"ERROR": 1, "VERBOSE": 4})


_loggers = []  # As in the real library, only the first counts.


class Runtime:
    _machine, _is_rtx = None, False  # set by a subclass

    def __init__(self, logger):
        _loggers.append(weakref.ref(logger))
        _log(ILogger.Severity.VERBOSE, "A runtime was made.")

    def deserialize_cuda_engine(self, serialized_engine):
        if _fails(self._machine, "deserialize_cuda_engine"):
            return None
        return ICudaEngine(self, msgspec.json.decode(serialized_engine, type=BuildJob))


class IRuntimeCache:
    """The shapes whose kernels have been compiled."""

    def __init__(self):
        self._shapes = set()

    def serialize(self):
        return msgspec.json.encode(sorted(self._shapes))

    def deserialize(self, blob):
        try:
            self._shapes |= msgspec.json.decode(blob, type=set[str])
        except msgspec.DecodeError:
            return False
        return True


class IRuntimeConfig:
    dynamic_shapes_kernel_specialization_strategy = DynamicShapesKernelSpecializationStrategy.LAZY

    def __init__(self):
        self._strategy, self._cache = None, IRuntimeCache()

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        self._cache = weakref.proxy(cache)
        return True


class ICudaEngine:
    device_memory_size_v2 = 1000

    def __init__(self, runtime, job):
        self._runtime, self._machine, self._profile = weakref.ref(runtime), runtime._machine, job.profile
        self._graph = CpuSession(Path(job.graph), threads=THREADS)

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, strategy):
        self._machine.require_no_capture("making a context")
        config = strategy
        if not isinstance(config, IRuntimeConfig):
            (config := IRuntimeConfig()).set_execution_context_allocation_strategy(strategy)
        require(
            config._strategy == ExecutionContextAllocationStrategy.USER_MANAGED, "scratch for each context"
        )
        return None if _fails(self._machine, "create_execution_context") else IExecutionContext(self, config)


class IExecutionContext:
    def __init__(self, engine, config):
        self._engine, self._machine, self._config = weakref.ref(engine), engine._machine, config
        self._shapes, self._addresses, self._scratch, self._last_run = {}, {}, None, None

    def set_device_memory(self, memory, size):
        require(memory % 256 == 0 and size >= ICudaEngine.device_memory_size_v2, "unfit scratch memory")
        self._scratch = memory, size

    def set_input_shape(self, name, shape):
        engine = self._engine()
        for size, axis in zip(shape, engine._graph.inputs[name].shape, strict=True):
            least, _, largest = engine._profile.get(axis, (axis,) * 3)
            require(least <= size <= largest, f"{name} {shape} is outside the profile")
        self._shapes[name] = shape
        return not _fails(self._machine, "set_input_shape")

    def set_tensor_address(self, name, memory):
        require(memory % 256 == 0, f"{name} is misaligned")
        self._addresses[name] = memory
        return not _fails(self._machine, "set_tensor_address")

    def is_stream_capturable(self, stream):
        return self._machine.can_capture

    def execute_async_v3(self, stream_handle):
        require(self._engine() and self._engine()._runtime(), "a context has outlived its engine or runtime")
        graph, machine = self._engine()._graph, self._machine
        require(self._scratch, "no scratch memory")
        require(self._shapes.keys() == graph.inputs.keys(), "an input has no shape")
        require(
            self._addresses.keys() == graph.inputs.keys() | graph.outputs.keys(), "a tensor has no address"
        )
        if not machine.can_capture:
            machine.require_no_capture("allocation")
        if machine.capture is not None:
            require(self._last_run == self._shapes, "a shape is captured before it has run")
        if self._engine()._runtime()._is_rtx:
            self._specialise()
        self._last_run = dict(self._shapes)
        if _fails(machine, "execute_async_v3"):
            return False
        machine.submit_prepared(stream_handle, _Run(self, graph).prepare)
        return True

    def _specialise(self):
        """Lazily, the kernels of a shape are never ready in time."""
        compiled, shape = self._config._cache._shapes, str(sorted(self._shapes.items()))
        strategy = self._config.dynamic_shapes_kernel_specialization_strategy
        if shape not in compiled:
            self._machine.require_no_capture("a fallback kernel")
            if strategy == DynamicShapesKernelSpecializationStrategy.EAGER:
                self._machine.calls["compile_kernels"] += 1
                compiled.add(shape)


class _Run:
    """A context's bindings as they were when it was enqueued."""

    def __init__(self, context, graph):
        self._context, self._machine, self._graph = weakref.ref(context), context._machine, graph
        self._shapes, self._addresses, self._scratch = (
            dict(context._shapes),
            dict(context._addresses),
            context._scratch,
        )
        self._axes = {}
        for name, tensor in graph.inputs.items():
            for axis, size in zip(tensor.shape, self._shapes[name], strict=True):
                require(self._axes.setdefault(axis, size) == size, f"inputs disagree on {axis}")
        for name in graph.outputs:
            if name.endswith(".updated"):
                require(
                    self._addresses[name] == self._addresses[name.removesuffix(".updated")], "not aliased"
                )

    def prepare(self, replayed):
        context = self._context()
        require(context is not None, "a graph has outlived its context")
        require(
            (context._shapes, context._addresses) == (self._shapes, self._addresses),
            "a replay after a change",
        )
        self._machine.runs["replayed" if replayed else "uncaptured"] += 1
        return self

    def __call__(self):
        machine, graph, arrays = self._machine, self._graph, {}
        require(self._context() is not None, "a context was destroyed with work in the stream")
        machine.view(*self._scratch)

        def array(name, tensor):
            shape, address = tensor.sized(self._axes), self._addresses[name]
            if address not in arrays:
                size = math.prod(shape) * np.dtype(tensor.dtype).itemsize
                arrays[address] = machine.view(address, size).view(tensor.dtype).reshape(shape)
            return arrays[address]

        graph.run_into(
            *(
                {name: array(name, tensor) for name, tensor in side.items()}
                for side in (graph.inputs, graph.outputs)
            )
        )
        for name in graph.outputs:
            machine.write_back(self._addresses[name], arrays[self._addresses[name]])


def _log(severity, message):
    require(_loggers[0]() is not None, "the first logger has been freed")
    _loggers[0]().log(severity, message)


def _fails(machine, function):
    machine.require_current()
    machine.calls[function] += 1
    if fails := machine.failing.get(function) == machine.calls[function]:
        _log(ILogger.Severity.ERROR, f"Error Code 1:\n{function} went wrong.")
    return fails
