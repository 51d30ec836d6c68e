"""The decoding suite runs on each of these backends."""

import sys
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import onnxruntime
import pytest
import xxhash

from blockdraft import BlockdraftError, Generator
from blockdraft.engines.backends import require_backend
from blockdraft.engines.gpu.cuda import Cuda
from blockdraft.engines.names import MODULES
from blockdraft.engines.tensorrt.build import build_engines
from tests.doubles import tensorrt
from tests.doubles.cuda import CudaRuntime, Machine, RealMachine
from tests.doubles.onnx_runtime import CudaSession

# `double` simulates TensorRT and CUDA. `double-on-gpu` simulates TensorRT alone, on real device memory.
ON_GPU = ("double-on-gpu", "cuda", "tensorrt", "tensorrt-rtx")
UNDER_TEST = ["cpu", "onnxruntime", "double", *(pytest.param(name, marks=pytest.mark.gpu) for name in ON_GPU)]
LARGE_LIMITS = {"max_block_size": 49, "max_new_tokens": 512}

_selected = SimpleNamespace(name="cpu", folder=None, machine=None, generators={})


def repeats(items):
    """Return the cases that `make test` leaves to `make test-large`.

    The fused engine runs every case. ONNX Runtime and the doubles run every test, but only on T5 and BART,
    since export checks every family's graphs. Of a test's other `parametrize` cases they run only the last,
    unless the test is marked `every_backend`.
    """
    repeated, last = [], {}
    for item in items:
        case = item.callspec.params if hasattr(item, "callspec") else {}
        if case.get("backend") not in ("double", "onnxruntime") or item.get_closest_marker("large"):
            continue
        if case.get("family", "t5") not in ("t5", "bart"):
            repeated.append(item)
        elif not item.get_closest_marker("every_backend"):
            varied = _parametrized(item) - {"backend", "family"}
            key = item.function, repr([value for name, value in case.items() if name not in varied])
            if key in last:
                repeated.append(last[key])
            last[key] = item
    return repeated


def _parametrized(item):
    """Return the names that a test's `parametrize` marks vary. Fixtures' parameters are not among them."""
    listed = [mark.args[0] for mark in item.iter_markers("parametrize")]
    return {name for names in listed for name in ([names] if isinstance(names, str) else names)}


@contextmanager
def simulated(machine, version="11.4.0"):
    """Within this, both kinds of TensorRT and, for a simulated machine, CUDA are the doubles."""
    with pytest.MonkeyPatch.context() as patch:
        for name in MODULES.values():
            library = SimpleNamespace(
                **vars(tensorrt) | {"__spec__": ModuleSpec(name, None)}, __version__=version
            )
            settings = {"_machine": machine, "_is_rtx": name == "tensorrt_rtx"}
            library.Runtime = type("Runtime", (tensorrt.Runtime,), settings)
            patch.setitem(sys.modules, name, library)
        patch.setattr("blockdraft.engines.tensorrt.build.compile_in_child", tensorrt.compile_at_once)
        if isinstance(machine, Machine):
            patch.setitem(sys.modules, "cuda.bindings.runtime", CudaRuntime(machine))
        yield machine


@contextmanager
def simulated_provider(machine):
    """Within this, ONNX Runtime has the double of its CUDA provider."""
    session = type("Session", (CudaSession,), {"machine": machine})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnxruntime, "InferenceSession", session)
        patch.setattr(
            onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
        )
        patch.setattr(onnxruntime, "preload_dlls", lambda: None)
        yield session


def skip_without(backend):
    try:
        Cuda() if backend == "double-on-gpu" else require_backend(backend)
    except BlockdraftError as error:
        pytest.skip(str(error))


@contextmanager
def selected(name, folder):
    global _selected
    if name in ON_GPU:
        skip_without(name)
    machine = {"double": Machine, "double-on-gpu": RealMachine}.get(name, lambda: None)()
    previous, _selected = _selected, SimpleNamespace(name=name, folder=folder, machine=machine, generators={})
    try:
        yield
    finally:
        for generator in _selected.generators.values():
            generator.close()
        _selected = previous
    assert name != "double" or not machine.leaks()


def load(bundle, threads=1):
    """Load the bundle in FP32 on the selected backend. Later calls return the same generator."""
    name, generators = _selected.name, _selected.generators
    if bundle not in generators:
        with ExitStack() as stack:
            if _selected.machine is not None:
                name = "tensorrt"
                stack.enter_context(simulated(_selected.machine))
            settings = {"backend": name, "precision": "fp32"}
            if name.startswith("tensorrt"):
                settings["engine_dir"] = (
                    _selected.folder / _selected.name / xxhash.xxh3_64_hexdigest(bytes(bundle))
                )
                build_engines(bundle, **settings, **LARGE_LIMITS)
            generators[bundle] = Generator.load(bundle, threads=threads, **settings)
    return generators[bundle]
