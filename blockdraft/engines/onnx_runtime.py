"""ONNX Runtime on the CPU, through IO binding."""

from pathlib import Path
from typing import Any

import onnxruntime

from blockdraft.engines.base import Buffers, Shapes
from blockdraft.errors import EngineError, summarise


class OnnxRuntimeEngine:
    def __init__(self, graph: Path, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4  # failures reach the user as exceptions
        # Graphs take turns. Each pool spins within a run and sleeps after it, so they share one budget.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.enable_mem_pattern = False  # it keeps a plan for every shape ever seen
        try:
            self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # its exceptions share no base class
            raise EngineError(
                f"ONNX Runtime {onnxruntime.__version__} cannot load {graph}: {summarise(error)}. "
                "Upgrade onnxruntime, or export the bundle again."
            ) from error
        self.inputs, self.outputs = _shapes(self._session.get_inputs()), _shapes(self._session.get_outputs())
        self._binding = self._session.io_binding()
        self._bound: dict[str, object] = {}  # the binding holds bare addresses, so this keeps them alive

    def bind(self, inputs: Buffers, outputs: Buffers) -> None:
        for bind, buffers in ((self._binding.bind_input, inputs), (self._binding.bind_output, outputs)):
            for name, buffer in buffers.items():
                assert buffer.flags.c_contiguous, name
                bind(name, "cpu", 0, buffer.dtype, buffer.shape, buffer.ctypes.data)
                self._bound[name] = buffer

    def run(self) -> None:
        try:
            self._session.run_with_iobinding(self._binding)
        except Exception as error:
            raise EngineError(
                f"ONNX Runtime failed: {summarise(error)}. If memory ran out, lower --batch-tokens."
            ) from error

    def unbind(self) -> None:
        self._binding.clear_binding_inputs()
        self._binding.clear_binding_outputs()
        self._bound.clear()


def _shapes(values: list[Any]) -> Shapes:
    return {it.name: tuple(size if isinstance(size, int) else -1 for size in it.shape) for it in values}
