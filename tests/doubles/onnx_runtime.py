"""ONNX Runtime's CUDA provider: its CPU provider on the simulated device's memory, in the stream's order."""

import math

from onnxruntime import InferenceSession

from tests.doubles.cuda import require


class CudaSession(InferenceSession):
    machine, starts = None, True  # set by a subclass

    def __init__(self, graph, options, providers):
        super().__init__(graph, options, providers=["CPUExecutionProvider"])
        [provider] = providers
        self._stream = int(provider[1]["user_compute_stream"]) if isinstance(provider, tuple) else None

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
        return self.machine.submit(self._stream, lambda: InferenceSession.run_with_iobinding(self, binding))


class _Binding:
    def __init__(self, machine):
        self._machine, self.bound = machine, {}

    def bind_input(self, *arguments):
        self._bind("bind_input", *arguments)

    def bind_output(self, *arguments):
        self._bind("bind_output", *arguments)

    def _bind(self, method, name, device_type, device_id, element_type, shape, buffer_ptr):
        require(device_type == "cuda", f"{name} would be copied from or to the host")
        self._machine.view(buffer_ptr, math.prod(shape) * element_type.itemsize)
        self.bound[method, name] = element_type, shape, buffer_ptr
