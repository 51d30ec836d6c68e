"""A GPU backend's verifier beside the FP32 graphs on the CPU, through Polygraphy's comparator."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np
from polygraphy.backend.base import BaseRunner
from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
from polygraphy.common import TensorMetadata
from polygraphy.comparator import Comparator, SimpleCompareFunc
from polygraphy.logger import G_LOGGER

from blockdraft.bundle import contract
from blockdraft.bundle.folder import Bundle
from blockdraft.engines.backends import Backend
from blockdraft.engines.gpu.buffers import GraphBuffers
from blockdraft.engines.gpu.cuda import Device
from blockdraft.engines.gpu.graph import DeviceGraph

_BLOCK = 16
_TOLERANCE = 0.05  # of the mean error, absolute or relative
_COMPARED = (contract.ENCODER_STATES, contract.HIDDEN_STATES, contract.LOGITS, contract.BEST_SCORES)


class EngineRunner(BaseRunner):
    """Polygraphy's own TensorRT runner would not bind a cache's input and output to one address."""

    def __init__(self, engine: DeviceGraph, device: Device, axes: dict[str, int]) -> None:
        super().__init__(name="gpu")
        self._engine, self._device = engine, device
        shape = (axes[name] for name in ("batch", "source", "block", "window"))
        self._binding = GraphBuffers(engine, device, axes).shaped(*shape).binding

    def get_input_metadata_impl(self) -> TensorMetadata:
        metadata = TensorMetadata()
        for name in self._engine.inputs:
            metadata.add(name, self._binding.arrays[name].dtype, self._binding.arrays[name].shape)
        return metadata

    def infer_impl(self, feed_dict: dict[str, Any]) -> OrderedDict[str, Any]:
        device, arrays = self._device, self._binding.arrays
        wanted = [name for name in _COMPARED if name in self._engine.outputs]
        pinned = {
            name: device.allocate_pinned(arrays[name].nbytes)
            .view(arrays[name].dtype)
            .reshape(arrays[name].shape)
            for name in (*feed_dict, *wanted)
        }
        for name, values in feed_dict.items():
            pinned[name][...] = values
            device.upload(arrays[name], pinned[name])
        self._engine.run(lambda enqueue: enqueue(self._binding))
        for name in wanted:
            device.download(pinned[name], arrays[name])
        device.synchronise()
        self.inference_time = 0.0
        return OrderedDict((name, pinned[name].copy()) for name in wanted)


def parity(bundle: Bundle, backend: Backend) -> Iterator[str]:
    """A line for each output, on the first of the bundle's probes that fits."""
    manifest, gpu = bundle.manifest, backend.gpu
    if "fp32" not in manifest.precisions or not manifest.probes:
        yield "Not run: it needs a current bundle with fp32. Export with --precision fp32,fp16."
        return
    G_LOGGER.module_severity = G_LOGGER.CRITICAL
    probe = next(probe for probe in manifest.probes if len(probe.source_ids) <= gpu.limits.max_source_tokens)
    tokens = probe.decoder_ids[:_BLOCK]
    axes = gpu.limits.axes(manifest, "verifier") | {
        "batch": 1,
        "source": len(probe.source_ids),
        "block": len(tokens),
    }
    values = {
        contract.SOURCE_IDS: probe.source_ids,
        contract.SOURCE_LENGTHS: len(probe.source_ids),
        contract.TOKENS: tokens,
        contract.POSITION_IDS: np.arange(len(tokens)),
        contract.ATTENTION_MASK: np.tri(len(tokens), axes["capacity"]),
    }
    files = manifest.precisions["fp32"].encoder, manifest.precisions["fp32"].decoder
    verifier = backend.engines["verifier"]
    for file, engine in zip(files, (verifier.encoder, verifier.decoder), strict=True):
        feed = {name: np.zeros(tensor.sized(axes), tensor.dtype) for name, tensor in engine.inputs.items()}
        for name in feed.keys() & values.keys():
            feed[name][...] = values[name]
        reference = OnnxrtRunner(SessionFromOnnx(str(bundle.verified(file))), name="fp32")
        results = Comparator.run([EngineRunner(engine, gpu.device, axes), reference], data_loader=[feed])
        compare = SimpleCompareFunc(atol=_TOLERANCE, rtol=_TOLERANCE, check_error_stat="mean")
        for name, outcome in compare(results["gpu"][0], results["fp32"][0]).items():
            errors = f"mean error {outcome.mean_absdiff:.2g}, largest {outcome.max_absdiff:.2g}"
            yield f"{name}: {'matches' if outcome else 'DIFFERS'}, {errors}"
        values |= results["fp32"][0].items()
