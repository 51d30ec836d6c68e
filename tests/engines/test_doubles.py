"""The doubles offer only what the real libraries have, and reject what they reject."""

import enum
import inspect
import re
from pathlib import Path

import msgspec
import numpy as np
import pytest

from blockdraft.engines.gpu.cuda import Cuda, Device
from blockdraft.engines.tensorrt.build import BuildJob
from blockdraft.engines.tensorrt.log import trt_logger
from tests.backends import simulated
from tests.doubles import tensorrt
from tests.doubles.cuda import CudaRuntime, Machine, Misuse


def assert_within(double, real):
    """Each public member exists, with the same values or the same leading parameters."""
    members = {
        name: member
        for name, member in vars(double).items()
        if not name.startswith("_") or name == "__init__"
    }
    for name, member in (double.__members__ if issubclass(double, enum.Enum) else members).items():
        if name == "__init__" and double is not tensorrt.Runtime:
            continue  # the library makes these itself
        theirs = getattr(real, name)
        if inspect.isclass(member):
            assert_within(member, theirs)
        elif inspect.isfunction(member):
            ours = [parameter for parameter in inspect.signature(member).parameters if parameter != "self"]
            forms = re.findall(rf"^(?:\d\. )?{name}\((.*)\)", theirs.__doc__, re.M)
            names = [
                [part.split(":")[0].split()[-1] for part in form.split(",") if part and "self" not in part]
                for form in forms
            ]
            assert ours in names, name
        elif isinstance(member, int) and not isinstance(theirs, property):
            assert int(theirs) == member, name


def test_the_cuda_double_is_within_cuda_bindings():
    real = pytest.importorskip("cuda.bindings.runtime", reason="cuda-bindings has no wheel for this platform")
    assert_within(CudaRuntime, real)
    assert all(
        hasattr(real.cudaDeviceProp, name)
        for name in vars(CudaRuntime(Machine()).cudaGetDeviceProperties(0)[1])
    )


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, member in vars(tensorrt).items()
        if inspect.isclass(member) and re.match("I[A-Z]|Runtime|.*Strategy", name)
    ],
)
def test_the_tensorrt_double_is_within_tensorrt_rtx(name):
    real = pytest.importorskip("tensorrt_rtx", reason="tensorrt-rtx has no wheel for this platform")
    assert_within(getattr(tensorrt, name), getattr(real, name))


class Rig:
    """A tiny encoder, bound and run correctly, for a test to misuse."""

    def __init__(self, graph):
        with simulated(Machine()) as self.machine:
            self.device = Device(Cuda())
        self.runtime = type("Runtime", (tensorrt.Runtime,), {"_machine": self.machine})(trt_logger(tensorrt))
        job = BuildJob("tensorrt", str(graph), "", "", {"batch": (1, 1, 2), "source": (1, 4, 8)}, "")
        self.engine = self.runtime.deserialize_cuda_engine(msgspec.json.encode(job))
        self.context, self.spare = self.new_context(), self.device.allocate((1024,), np.uint8)
        self.pinned = self.device.allocate_pinned(1024)
        self.run()
        self.device.synchronise()

    def new_context(self, shapes=True, addresses=True):
        context, graph = self.engine.create_execution_context(2), self.engine._graph
        context.set_device_memory(self.device.allocate((1000,), np.uint8).address, 1000)
        for name, tensor in (graph.inputs | graph.outputs).items():
            array = self.device.allocate(tensor.sized({"batch": 1, "source": 4}), tensor.dtype)
            if shapes and name in graph.inputs:
                context.set_input_shape(name, array.shape)
            if addresses:
                context.set_tensor_address(name, array.address)
        return context

    def run(self, context=None):
        (context or self.context).execute_async_v3(self.device.stream)

    def replay_after(self, change):
        replay = self.device.capture(self.run)
        change()
        replay.launch()

    def write_during_upload(self):
        self.device.upload(self.spare, self.pinned)
        self.pinned[0] = 0
        self.device.synchronise()

    def capture_lazily_specialised(self):
        self.runtime._is_rtx = True
        self.run()
        self.device.capture(self.run)

    def capture_an_engine_that_allocates(self):
        self.machine.can_capture = False
        self.device.capture(self.run)

    def destroy_a_running_context(self):
        self.run(self.new_context())
        self.device.synchronise()

    def capture_cold(self):
        context = self.new_context()
        self.device.capture(lambda: self.run(context))


@pytest.fixture
def rig(tiny):
    return Rig(next(Path(tiny("t5").bundle).glob("encoder*")))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda rig: rig.run(rig.new_context(shapes=False)), "no shape"),
        (lambda rig: rig.run(rig.new_context(addresses=False)), "no address"),
        (lambda rig: rig.context.set_input_shape("source_ids", (1, 9)), "outside the profile"),
        (lambda rig: rig.context.set_tensor_address("source_ids", rig.spare.address + 8), "misaligned"),
        (lambda rig: rig.context.execute_async_v3(0), "default stream"),
        (lambda rig: rig.device.zero(rig.spare._replace(shape=(1025,))), "not within an allocation"),
        (lambda rig: rig.device.upload(rig.spare, np.zeros(1024, np.uint8)), "not within an allocation"),
        (lambda rig: rig.device.capture(lambda: rig.device.allocate((1,), np.uint8)), "allocation during"),
        (lambda rig: rig.device.capture(rig.device.synchronise), "synchronisation during"),
        (Rig.capture_cold, "before it has run"),
        (Rig.capture_lazily_specialised, "fallback kernel during"),
        (Rig.capture_an_engine_that_allocates, "allocation during"),
        (Rig.destroy_a_running_context, "destroyed with work"),
        (Rig.write_during_upload, "while a copy"),
        (lambda rig: rig.replay_after(lambda: rig.context.set_input_shape("source_ids", (1, 3))), "a change"),
        (lambda rig: rig.replay_after(lambda: rig.context.set_tensor_address("source_ids", 256)), "a change"),
    ],
)
def test_misuse_fails(rig, misuse, message):
    with pytest.raises(Misuse, match=message):
        misuse(rig)


def test_a_read_before_synchronisation_finds_garbage_and_a_leak_shows(rig):
    rig.pinned[:] = 0
    rig.device.download(rig.pinned, rig.spare)
    assert np.isnan(rig.pinned.view(np.float32)).all()
    rig.device.synchronise()
    assert not rig.pinned.any()
    assert rig.machine.leaks()
    rig.device.close()
    assert not rig.machine.leaks()
