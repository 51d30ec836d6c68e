"""ONNX Runtime's CUDA provider: its CPU provider on the simulated device's memory, in the stream's order."""

import math
import threading
from functools import partial

from onnxruntime import InferenceSession

from tests.doubles import tensorrt
from tests.doubles.cuda import require


class CudaSession(InferenceSession):
    machine, starts, places_all_nodes = None, True, True  # set by a subclass

    def __init__(self, graph, sess_options=None, *, providers):
        [provider] = providers
        settings = provider[1] if isinstance(provider, tuple) else {}
        self._stream = int(settings["user_compute_stream"]) if settings else None
        self._graphs = {} if settings.get("enable_cuda_graph") == "1" else None  # by thread and id
        if self._graphs is not None and not self.places_all_nodes:
            raise RuntimeError("the graph has nodes on the CPU")
        if settings:
            require(int(settings["device_id"]) == self.machine.index, "a session is on another GPU")
            sess_options.intra_op_num_threads = tensorrt.THREADS
        super().__init__(graph, sess_options, providers=["CPUExecutionProvider"])

    def get_providers(self):
        return ["CUDAExecutionProvider"] * (
            self.starts and self._stream is not None
        ) + super().get_providers()

    def io_binding(self):
        return super().io_binding() if self._stream is None else _Binding(self.machine)

    def run_with_iobinding(self, iobinding, run_options=None):
        if self._stream is None:
            return super().run_with_iobinding(iobinding, run_options)
        binding = super().io_binding()
        for (method, name), arguments in iobinding.bound.items():
            getattr(binding, method)(name, "cpu", 0, *arguments)
        work = partial(InferenceSession.run_with_iobinding, self, binding)
        graph_id, machine = run_options.get_run_config_entry("gpu_graph_id"), self.machine
        machine.require_no_capture("a run")
        key = threading.get_ident(), graph_id
        is_replay = key in (self._graphs or ())
        if is_replay:
            require(self._graphs[key] == iobinding.bound, "a replay would ignore the new binding")
        elif self._graphs is not None and graph_id != "-1":
            machine.submit(self._stream, work)  # it runs more than once, and then captures
            machine.calls["capture"] += 1
            if machine.failing.get("capture") == machine.calls["capture"]:
                machine.capture = []
                raise RuntimeError("the capture was invalidated")
            self._graphs[key] = dict(iobinding.bound)
        machine.runs["replayed" if is_replay else "uncaptured"] += 1
        return machine.submit(self._stream, work)


class _Binding:
    def __init__(self, machine):
        self._machine, self.bound = machine, {}

    def bind_input(self, *arguments):
        self._bind("bind_input", *arguments)

    def bind_output(self, *arguments):
        self._bind("bind_output", *arguments)

    def _bind(self, method, name, device_type, device_id, element_type, shape, buffer_ptr):
        require(device_type == "cuda", f"{name} would be copied from or to the host")
        require(device_id == self._machine.index, f"{name} is said to be on another GPU")
        self._machine.view(buffer_ptr, math.prod(shape) * element_type.itemsize)
        self.bound[method, name] = element_type, shape, buffer_ptr
