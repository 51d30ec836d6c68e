"""A GPU, through `cuda-bindings`: one stream, its memory and its graphs."""

import ctypes
import importlib
import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from blockdraft.engines.gpu.driver import installation_advice
from blockdraft.engines.gpu.graph import CudaGraph, DeviceArray
from blockdraft.errors import EngineError, OptionError, summarise


class Cuda:
    """One of the visible GPUs. Making this leaves the thread's current device alone."""

    def __init__(self, backend: str = "tensorrt", index: int = 0) -> None:
        """`backend` only chooses the extra that an error names."""
        try:
            self.api: Any = importlib.import_module("cuda.bindings.runtime")
            status, count = self.api.cudaGetDeviceCount()
        except (ImportError, RuntimeError) as error:
            raise EngineError(
                f"CUDA cannot be loaded: {summarise(error)}. {installation_advice(backend)}"
            ) from error
        if status or not count:
            remedy = (
                installation_advice(backend)
                if status == self.api.cudaError_t.cudaErrorInsufficientDriver
                else "Check CUDA_VISIBLE_DEVICES and `nvidia-smi`, or use --backend cpu."
            )
            cause = self._explain(status) if status else "none is visible"
            raise EngineError(f"There is no usable GPU: {cause}. {remedy}")
        if index not in range(count):
            raise OptionError.invalid(
                "device_index", index, f"The visible GPUs are numbered 0 to {count - 1}"
            )
        self.index, properties = index, self.call("cudaGetDeviceProperties", index)
        self.gpu = f"{properties.name.decode()} (SM {properties.major}.{properties.minor})"

    def call(self, function: str, *arguments: object) -> Any:
        status, *results = getattr(self.api, function)(*arguments)
        if status:
            remedy = (
                "Free GPU memory, or build with a lower --max-batch-size or --max-source-tokens."
                if status == self.api.cudaError_t.cudaErrorMemoryAllocation
                else "Check the GPU with `nvidia-smi`, then load the model again."
            )
            raise EngineError(f"{function} failed: {self._explain(status)}. {remedy}")
        return results[0] if results else None

    def _explain(self, status: object) -> str:
        return str(self.api.cudaGetErrorString(status)[1].decode())


class Device:
    """All work goes in order on one stream. Memory that is allocated here lives until `close`."""

    def __init__(self, cuda: Cuda) -> None:
        self.name, self.index, self._cuda, self._api = cuda.gpu, cuda.index, cuda, cuda.api
        self._cleanup, self._closed = ExitStack(), False
        self._stream = self._call("cudaStreamCreateWithFlags", self._api.cudaStreamNonBlocking)
        self._cleanup.callback(self._call, "cudaStreamDestroy", self._stream)
        self.stream, self.synchronisations = int(self._stream), 0

    def _call(self, function: str, *arguments: object) -> Any:
        """The current device belongs to a thread, and a user's drafter may change it, so it is always set.

        TensorRT and ONNX Runtime find it set too, since a copy or an allocation precedes their calls.
        """
        self._cuda.call("cudaSetDevice", self.index)
        return self._cuda.call(function, *arguments)

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        """Zeroed, and aligned to 256 bytes as all of CUDA's allocations are."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        array = DeviceArray(int(self._call("cudaMalloc", size)), shape, np.dtype(dtype))
        self._cleanup.callback(self._call, "cudaFree", array.address)
        self.zero(array)
        return array

    def allocate_pinned(self, size: int) -> NDArray[np.uint8]:
        address = int(self._call("cudaMallocHost", size))
        self._cleanup.callback(self._call, "cudaFreeHost", address)
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    def zero(self, array: DeviceArray) -> None:
        if array.nbytes:
            self._call("cudaMemsetAsync", array.address, 0, array.nbytes, self._stream)

    def upload(self, target: DeviceArray, pinned: NDArray[Any]) -> None:
        kind = self._api.cudaMemcpyKind.cudaMemcpyHostToDevice
        self._call("cudaMemcpyAsync", target.address, pinned.ctypes.data, target.nbytes, kind, self._stream)

    def download(self, pinned: NDArray[Any], source: DeviceArray) -> None:
        kind = self._api.cudaMemcpyKind.cudaMemcpyDeviceToHost
        self._call("cudaMemcpyAsync", pinned.ctypes.data, source.address, source.nbytes, kind, self._stream)

    def copy(self, target: DeviceArray, source: DeviceArray, axis: int = 0) -> None:
        """Copy what two arrays have in common. Their shapes are the same before `axis`."""
        assert (target.shape[:axis], target.dtype) == (source.shape[:axis], source.dtype)
        if lines := math.prod(source.shape[:axis]):
            to_pitch, from_pitch = target.nbytes // lines, source.nbytes // lines
            self._copy_2d(
                target.address, to_pitch, source.address, from_pitch, min(to_pitch, from_pitch), lines
            )

    def move(self, array: DeviceArray, source: int, target: int, axis: int) -> None:
        """Copy one index along `axis` to another."""
        pitch = array.nbytes // (lines := math.prod(array.shape[:axis]))
        size = pitch // array.shape[axis]
        self._copy_2d(array.address + target * size, pitch, array.address + source * size, pitch, size, lines)

    def _copy_2d(self, *sizes: int) -> None:
        kind = self._api.cudaMemcpyKind.cudaMemcpyDeviceToDevice
        self._call("cudaMemcpy2DAsync", *sizes, kind, self._stream)

    def synchronise(self) -> None:
        self._call("cudaStreamSynchronize", self._stream)
        self.synchronisations += 1

    def capture(self, enqueue: Callable[[], None]) -> CudaGraph:
        """Record what `enqueue` puts on the stream, which does not run it."""
        mode = self._api.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        try:
            self._call("cudaStreamBeginCapture", self._stream, mode)
            enqueue()
            graph = self._call("cudaStreamEndCapture", self._stream)
            try:
                executable = self._call("cudaGraphInstantiate", graph, 0)
            finally:
                self._call("cudaGraphDestroy", graph)
        except BaseException:
            self.abandon_capture()
            raise
        return CudaGraph(
            partial(self._call, "cudaGraphLaunch", executable, self._stream),
            partial(self._call, "cudaGraphExecDestroy", executable),
        )

    def abandon_capture(self) -> None:
        """A capture that failed leaves the stream unusable until it is ended."""
        status, graph = self._api.cudaStreamEndCapture(self._stream)
        if not status:
            self._api.cudaGraphDestroy(graph)

    def on_close(self, release: Callable[[], None]) -> None:
        """Things are released in the reverse of the order in which they were made or named here."""
        self._cleanup.callback(release)

    def require_open(self) -> None:
        if self._closed:
            raise EngineError("The Generator that owned this GPU memory is closed. Load a new one.")

    def close(self) -> None:
        self._closed = True
        with self._cleanup:
            self.synchronise()
