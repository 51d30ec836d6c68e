"""`cuda.bindings.runtime` on host memory. Work waits in its stream until a synchronisation."""

import enum
import threading
from collections import Counter
from functools import partial
from types import SimpleNamespace

import numpy as np
from sortedcontainers import SortedDict

GARBAGE = 0xFF  # NaN as a float, and -1 as an id


class Misuse(AssertionError):
    """What the real library would answer with an error, a crash or wrong numbers."""


def require(condition, message):
    if not condition:
        raise Misuse(message)


class Machine:
    """The simulated GPU's state, and what tests ask about it."""

    def __init__(self, name="Simulated 1", index=0):
        self.name, self.index = name, index  # The GPUs before this index must not be used.
        self.thread = threading.local()  # It has `device` once the thread has set one.
        self.memory = SortedDict()  # address: (kind, bytes)
        self.streams = {}  # handle: the work that waits in it
        self.graphs = {}  # handle: its work
        self.capture = None  # the work that is being recorded
        self.calls, self.bus_bytes = Counter(), 0
        self.runs = Counter()  # of engines: "replayed" or "uncaptured"
        self.failing = {}  # function: the call of it, counted from 1, that fails
        self._handles = iter(range(100, 10**9))

    def leaks(self):
        return [*self.memory, *self.streams, *self.graphs]

    def require_current(self):
        require(getattr(self.thread, "device", None) == self.index, "this thread has not chosen this GPU")

    def handle(self):
        return next(self._handles)

    def view(self, address, size, kind="device"):
        start = next(self.memory.irange(maximum=address, reverse=True), 0)
        found, content = self.memory.get(start, (None, b""))
        require(
            address + size <= start + len(content),
            f"{size} bytes at {address:#x} are not within an allocation",
        )
        require(found == kind, f"{found} memory is used as {kind} memory")
        return content[address - start :][:size]

    def write_back(self, address, content):
        """`view` gave the memory itself."""

    def submit(self, stream, work):
        self.submit_prepared(stream, lambda replayed: work)

    def submit_prepared(self, stream, prepare):
        """`prepare(replayed)` gives the work each time that it really enters the stream."""
        require(stream in self.streams, "the default stream, or an unknown one")
        self.require_current()
        if self.capture is None:
            self.streams[stream].append(prepare(False))
        else:
            self.capture.append(prepare)

    def drain(self, stream):
        waiting, self.streams[stream] = self.streams[stream], []
        for work in waiting:
            work()

    def require_no_capture(self, action):
        require(self.capture is None, f"{action} during a capture")

    can_capture = True  # if not, engines allocate as they run


class CudaRuntime:
    cudaError_t = enum.IntEnum(
        "cudaError_t",
        {
            "cudaSuccess": 0,
            "cudaErrorMemoryAllocation": 2,
            "cudaErrorInsufficientDriver": 35,
            "cudaErrorIllegalState": 401,
        },
    )
    cudaMemcpyKind = enum.IntEnum(
        "cudaMemcpyKind", "cudaMemcpyHostToDevice cudaMemcpyDeviceToHost cudaMemcpyDeviceToDevice"
    )
    cudaStreamCaptureMode = enum.IntEnum("cudaStreamCaptureMode", "cudaStreamCaptureModeThreadLocal")
    cudaStreamNonBlocking = 1

    def __init__(self, machine):
        self._machine = machine

    def __getattribute__(self, name):
        """Count each call, put its status first, and fail it if a test asks."""
        member = object.__getattribute__(self, name)
        if name.startswith("_") or not hasattr(member, "__func__"):
            return member

        def call(*arguments):
            self._machine.calls[name] += 1
            if self._machine.failing.get(name) == self._machine.calls[name]:
                if name == "cudaStreamEndCapture":  # an invalidated capture ends too
                    self._machine.capture = None
                return self.cudaError_t.cudaErrorMemoryAllocation, None
            if name == "cudaStreamEndCapture" and self._machine.capture is None:
                return self.cudaError_t.cudaErrorIllegalState, None
            if not name.startswith(("cudaGet", "cudaSetDevice")):
                self._machine.require_current()
            result = member(*arguments)
            return self.cudaError_t.cudaSuccess, *([] if result is None else [result])

        return call

    def cudaGetErrorString(self, error):
        return b"out of memory"

    def cudaGetDeviceCount(self):
        return self._machine.index + 1

    def cudaSetDevice(self, device):
        self._machine.thread.device = device

    def cudaGetDeviceProperties(self, device):
        name = self._machine.name if device == self._machine.index else "Another"
        return SimpleNamespace(name=name.encode(), major=9, minor=0)

    def cudaMalloc(self, size):
        return self._allocate(size, "device")

    def cudaMallocHost(self, size):
        return self._allocate(size, "pinned")

    def cudaFree(self, devPtr):
        self._free(devPtr, "device")

    def cudaFreeHost(self, ptr):
        self._free(ptr, "pinned")

    def cudaStreamCreateWithFlags(self, flags):
        self._machine.streams[handle := self._machine.handle()] = []
        return handle

    def cudaStreamDestroy(self, stream):
        require(not self._machine.streams.pop(stream), "a stream is destroyed with work in it")

    def cudaStreamSynchronize(self, stream):
        self._machine.require_no_capture("synchronisation")
        self._machine.drain(stream)

    def cudaMemsetAsync(self, devPtr, value, count, stream):
        target = self._machine.view(devPtr, count)
        self._machine.submit(stream, lambda: target.fill(value))

    def cudaMemcpyAsync(self, dst, src, count, kind, stream):
        machine, uploading = self._machine, kind == self.cudaMemcpyKind.cudaMemcpyHostToDevice
        target = machine.view(dst, count, "device" if uploading else "pinned")
        source = machine.view(src, count, "pinned" if uploading else "device")
        host = source if uploading else target

        def prepare(replayed):
            machine.bus_bytes += count
            if not uploading:
                target.fill(GARBAGE)  # which is what a read before the synchronisation finds
            return partial(copy, host.tobytes())

        def copy(untouched):
            require(host.tobytes() == untouched, "pinned memory was written while a copy was using it")
            target[:] = source

        machine.submit_prepared(stream, prepare)

    def cudaMemcpy2DAsync(self, dst, dpitch, src, spitch, width, height, kind, stream):
        require(kind == self.cudaMemcpyKind.cudaMemcpyDeviceToDevice, "only copies on the device are offered")
        require(0 < width <= min(dpitch, spitch), "a line is wider than its pitch")
        target, source = (
            np.lib.stride_tricks.as_strided(
                self._machine.view(address, pitch * (height - 1) + width), (height, width), (pitch, 1)
            )
            for address, pitch in ((dst, dpitch), (src, spitch))
        )
        require(not np.shares_memory(target, source), "a copy overlaps itself")
        self._machine.submit(stream, lambda: np.copyto(target, source))

    def cudaStreamBeginCapture(self, stream, mode):
        self._machine.require_no_capture("a second capture")
        require(stream in self._machine.streams, "the default stream cannot be captured")
        self._machine.capture = []

    def cudaStreamEndCapture(self, stream):
        machine = self._machine
        machine.graphs[handle := machine.handle()], machine.capture = machine.capture, None
        return handle

    def cudaGraphInstantiate(self, graph, flags):
        self._machine.graphs[handle := self._machine.handle()] = list(self._machine.graphs[graph])
        return handle

    def cudaGraphLaunch(self, graphExec, stream):
        self._machine.require_no_capture("a launch")
        self._machine.streams[stream] += [prepare(True) for prepare in self._machine.graphs[graphExec]]

    def cudaGraphDestroy(self, graph):
        del self._machine.graphs[graph]

    def cudaGraphExecDestroy(self, graphExec):
        del self._machine.graphs[graphExec]

    def _allocate(self, size, kind):
        self._machine.require_no_capture("allocation")
        block = np.full(size + 256, GARBAGE, np.uint8)
        content = block[-block.ctypes.data % 256 :][:size]
        self._machine.memory[content.ctypes.data] = kind, content
        return content.ctypes.data

    def _free(self, address, kind):
        self._machine.require_no_capture("freeing")
        for stream in self._machine.streams:  # freeing waits for the whole device
            self._machine.drain(stream)
        require(self._machine.memory.pop(address, (None,))[0] == kind, f"{address:#x} is not {kind} memory")


class RealMachine:
    """In `Machine`'s place for the TensorRT double, so that our real CUDA calls run under it."""

    can_capture, capture = False, None

    def __init__(self):
        from blockdraft.engines.gpu.cuda import Cuda

        self._cuda, self.calls, self.runs, self.failing = Cuda(), Counter(), Counter(), {}
        self._kinds = self._cuda.api.cudaMemcpyKind

    def view(self, address, size):
        content = np.empty(size, np.uint8)
        self._cuda.call("cudaMemcpy", content.ctypes.data, address, size, self._kinds.cudaMemcpyDeviceToHost)
        return content

    def write_back(self, address, content):
        self._cuda.call(
            "cudaMemcpy", address, content.ctypes.data, content.nbytes, self._kinds.cudaMemcpyHostToDevice
        )
        self._cuda.call("cudaDeviceSynchronize")

    def submit_prepared(self, stream, prepare):
        self._cuda.call("cudaStreamSynchronize", stream)
        prepare(False)()

    def require_no_capture(self, action):
        pass

    def require_current(self):
        pass
