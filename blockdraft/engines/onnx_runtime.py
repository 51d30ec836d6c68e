"""ONNX Runtime through IO binding, on the CPU or on a CUDA stream."""

from pathlib import Path
from typing import Any

import onnxruntime

from blockdraft.engines.base import Buffers, DeviceArray, Tensor
from blockdraft.errors import EngineError, summarise

CUDA_PROVIDER = "CUDAExecutionProvider"

_DTYPES = {
    "tensor(float)": "float32",
    "tensor(float16)": "float16",
    "tensor(int64)": "int64",
    "tensor(bool)": "bool",
}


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


class OnnxRuntimeEngine:
    def __init__(self, graph: Path, threads: int, stream: int | None = None) -> None:
        options = session_options(threads)
        self._run_options: Any = None  # only set when needed: passing them slows every run
        provider: object = "CPUExecutionProvider"
        if stream is not None:
            provider = CUDA_PROVIDER, {"user_compute_stream": str(stream), "use_tf32": "0"}
            self._run_options = onnxruntime.RunOptions()
            self._run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        try:
            self._session = onnxruntime.InferenceSession(graph, options, providers=[provider])
        except Exception as error:  # its exceptions share no base class
            raise EngineError(
                f"ONNX Runtime {onnxruntime.__version__} cannot load {graph}: {summarise(error)}. "
                "Upgrade onnxruntime, or export the bundle again."
            ) from error
        self._session.disable_fallback()
        if stream is not None and CUDA_PROVIDER not in self._session.get_providers():  # it would use the CPU
            raise EngineError(
                "ONNX Runtime could not start its CUDA provider. Install the CUDA and cuDNN libraries "
                "that it needs with: pip install 'onnxruntime-gpu[cuda,cudnn]'"
            )
        self.inputs, self.outputs = (
            _tensors(self._session.get_inputs()),
            _tensors(self._session.get_outputs()),
        )
        self._binding = self._session.io_binding()
        self._bound: dict[str, object] = {}  # the binding holds bare addresses, so this keeps them alive

    def bind(self, inputs: Buffers, outputs: Buffers) -> None:
        for bind, buffers in ((self._binding.bind_input, inputs), (self._binding.bind_output, outputs)):
            for name, buffer in buffers.items():
                if isinstance(buffer, DeviceArray):
                    bind(name, "cuda", 0, buffer.dtype, buffer.shape, buffer.address)
                else:
                    assert buffer.flags.c_contiguous, name
                    bind(name, "cpu", 0, buffer.dtype, buffer.shape, buffer.ctypes.data)
                self._bound[name] = buffer

    def run(self) -> None:
        try:
            self._session.run_with_iobinding(self._binding, self._run_options)
        except Exception as error:
            raise EngineError(
                f"ONNX Runtime failed: {summarise(error)}. If memory ran out, lower --batch-tokens."
            ) from error

    def warm_up(self) -> None:
        self.run()

    def unbind(self) -> None:
        self._binding.clear_binding_inputs()
        self._binding.clear_binding_outputs()
        self._bound.clear()


def _tensors(values: list[Any]) -> dict[str, Tensor]:
    return {value.name: Tensor(tuple(value.shape), _DTYPES[value.type]) for value in values}
