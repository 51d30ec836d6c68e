"""ONNX Runtime's CUDA provider, on a device's stream and buffers."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnxruntime

from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import Graphs
from blockdraft.engines.gpu.cuda import Device
from blockdraft.engines.gpu.graph import Binding, CudaGraph, Work
from blockdraft.engines.onnx_runtime.session import as_engine_error, open_session, tensors
from blockdraft.errors import EngineError

CUDA_PROVIDER = "CUDAExecutionProvider"

_UNCAPTURED = -1  # as a `gpu_graph_id`


class CudaSession:
    """ONNX Runtime does the capturing: a CUDA graph for each binding, which lasts as long as the session.

    It keeps those graphs for each thread, so only the runtime's loop may run it.
    """

    def __init__(self, graph: Path, device: Device) -> None:
        self._device = device
        settings = {
            "device_id": str(device.index),
            "user_compute_stream": str(device.stream),
            "use_tf32": "0",
        }
        self._refusal: str | None = None
        try:
            self._session = open_session(graph, 1, (CUDA_PROVIDER, settings | {"enable_cuda_graph": "1"}))
        except EngineError as error:  # as when a node has no CUDA kernel
            self._session, self._refusal = open_session(graph, 1, (CUDA_PROVIDER, settings)), str(error)
        device.on_close(self._release)
        self._bindings: dict[Binding, Any] = {}
        if CUDA_PROVIDER not in self._session.get_providers():  # it would use the CPU
            raise EngineError(
                "ONNX Runtime could not start its CUDA provider. Install the CUDA and cuDNN libraries "
                "that it needs with: pip install 'onnxruntime-gpu[cuda,cudnn]'"
            )
        self.inputs, self.outputs = tensors(self._session.get_inputs()), tensors(self._session.get_outputs())
        self._uncaptured, self._captured = _run_options(_UNCAPTURED), dict[Binding, Any]()

    def run(self, work: Work) -> None:
        work(lambda binding: self._enqueue(binding, self._uncaptured))

    def capture(self, work: Work) -> CudaGraph:
        def launch() -> None:
            work(self._replay)

        if self._refusal:
            raise EngineError(self._refusal)
        try:
            launch()  # the first run of an id repeats itself until it is captured
        except EngineError:
            self._device.abandon_capture()
            raise
        return CudaGraph(launch, lambda: None)

    def _replay(self, binding: Binding) -> None:
        if binding not in self._captured:
            self._captured[binding] = _run_options(len(self._captured) + 1)
        self._enqueue(binding, self._captured[binding])

    def _enqueue(self, binding: Binding, options: Any) -> None:
        if binding not in self._bindings:
            bound = self._session.io_binding()
            for name, array in binding.arrays.items():
                bind = bound.bind_input if name in self.inputs else bound.bind_output
                bind(name, "cuda", self._device.index, array.dtype, array.shape, array.address)
            self._bindings[binding] = bound
        with as_engine_error():
            self._session.run_with_iobinding(self._bindings[binding], options)

    def _release(self) -> None:
        """The session must go before its stream."""
        self._bindings, self._session = {}, None


def load_sessions(bundle: Bundle, models: Iterable[Graphs], device: Device) -> list[CudaSession]:
    onnxruntime.preload_dlls()  # finds CUDA and cuDNN where pip puts them
    sessions = []
    for graphs in models:
        bundle.verified(graphs.weights)
        sessions += [CudaSession(bundle.verified(file), device) for file in (graphs.encoder, graphs.decoder)]
    return sessions


def _run_options(graph_id: int) -> Any:
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options
