"""Opening and running ONNX Runtime's sessions."""

import ctypes
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnxruntime

from blockdraft.bundle.contract import Tensor
from blockdraft.engines.base import Arrays
from blockdraft.errors import EngineError, summarise

_DTYPES = {
    "tensor(float)": "float32",
    "tensor(float16)": "float16",
    "tensor(int64)": "int64",
    "tensor(bool)": "bool",
}
Weights = dict[str, Any]  # These buffers are read in place of the files that a graph names.
_SESSIONS: weakref.WeakSet[Any] = weakref.WeakSet()


def _leak_sessions() -> None:
    """In a forked child, a session's destructor would wait for ever for threads that are not there."""
    for session in _SESSIONS:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_sessions)


def session_options(threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # failures reach the user as exceptions
    # Graphs take turns. Each pool spins within a run and sleeps after it, so they share one budget.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.enable_mem_pattern = False  # it keeps a plan for every shape ever seen
    # Q/DQ graphs are TensorRT's. Here they are only simulated, since x86 would saturate on their weights.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    return options


def open_session(
    graph: Path, threads: int, provider: object = "CPUExecutionProvider", weights: Weights | None = None
) -> Any:
    options = session_options(threads)
    if weights:
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
        contents = [*weights.values()]
        options.add_external_initializers_from_files_in_memory([*weights], contents, [*map(len, contents)])
    try:
        session = onnxruntime.InferenceSession(graph, options, providers=[provider])
    except Exception as error:  # its exceptions share no base class
        raise EngineError(
            f"ONNX Runtime {onnxruntime.__version__} cannot load {graph}: {summarise(error)}. "
            "Upgrade onnxruntime, or export the bundle again."
        ) from error
    _SESSIONS.add(session)
    session.disable_fallback()
    return session


@contextmanager
def as_engine_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise EngineError(
            f"ONNX Runtime failed: {summarise(error)}. If memory ran out, lower --batch-tokens."
        ) from error


def tensors(values: list[Any]) -> dict[str, Tensor]:
    return {value.name: Tensor(tuple(value.shape), _DTYPES[value.type]) for value in values}


class CpuSession:
    """One graph on the CPU. Any number of threads may run it."""

    def __init__(self, graph: Path, threads: int, weights: Weights | None = None) -> None:
        self._session, self.threads = open_session(graph, threads, weights=weights), threads
        self._weights = weights  # The session reads them for as long as it lives.
        self.inputs, self.outputs = tensors(self._session.get_inputs()), tensors(self._session.get_outputs())

    def run(self, inputs: Arrays) -> Arrays:
        with as_engine_error():
            return dict(zip(self.outputs, self._session.run(None, inputs), strict=True))

    def run_into(self, inputs: Arrays, outputs: Arrays) -> None:
        """Compute these outputs in place. Inputs that the graph does not take are ignored."""
        binding = self._session.io_binding()
        taken = {name: inputs[name] for name in self.inputs}
        for bind, arrays in ((binding.bind_input, taken), (binding.bind_output, outputs)):
            for name, array in arrays.items():
                assert array.flags.c_contiguous, name
                bind(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        with as_engine_error():
            self._session.run_with_iobinding(binding)
