"""The child process of `build`: one graph to one engine.

It prints the graph's signature as JSON, and everything else to standard error, which is the build's log.
"""

import logging
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import onnx

from blockdraft.bundle.contract import Tensor
from blockdraft.engines.gpu.cuda import Cuda
from blockdraft.engines.tensorrt.build import BuildJob, Signature
from blockdraft.engines.tensorrt.library import import_tensorrt
from blockdraft.engines.tensorrt.log import LINE_FORMAT, trt_logger
from blockdraft.engines.tensorrt.rewrites import accumulate_in_fp32, pin_axes, read_whole_cache


def signature(model: onnx.ModelProto) -> Signature:
    def describe(values: Iterable[onnx.ValueInfoProto]) -> dict[str, Tensor]:
        return {
            value.name: Tensor(
                tuple(axis.dim_param or axis.dim_value for axis in value.type.tensor_type.shape.dim),
                onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type).name,
            )
            for value in values
        }

    return describe(model.graph.input), describe(model.graph.output)


def rewritten(job: BuildJob) -> tuple[onnx.ModelProto, Signature]:
    """Return the graph in the job's form, without its weights."""
    model = onnx.load(job.graph, load_external_data=False)
    if job.form == "no-slice":
        read_whole_cache(model)
    described = signature(model)
    pin_axes(model, job.profile)
    if job.form == "full":
        accumulate_in_fp32(model, in_attention=job.fp32_attention)
    return model, described


def compile_graph(job: BuildJob) -> Signature:
    trt, (model, (inputs, outputs)) = import_tensorrt(job.backend), rewritten(job)
    if job.backend == "tensorrt":  # It builds for the current device. RTX needs none.
        Cuda(job.backend, job.device_index).call("cudaSetDevice", job.device_index)
    logger = trt_logger(trt)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(model.SerializeToString(), job.graph):  # the path locates the weights
        sys.exit(str(parser.get_error(0)))
    profile, config = builder.create_optimization_profile(), builder.create_builder_config()
    for name, tensor in inputs.items():
        sizes = (
            dict(zip(job.profile, column, strict=True)) for column in zip(*job.profile.values(), strict=True)
        )
        profile.set_shape(name, *map(tensor.sized, sizes))
    config.add_optimization_profile(profile)
    config.clear_flag(trt.BuilderFlag.TF32)  # FP32 is asked for where the precision matters
    if job.logs_layers:
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    if job.backend == "tensorrt-rtx":  # it times nothing, and by default may allocate as it runs
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
        timing_cache = None
    else:
        timing_cache = _attach_timing_cache(config, Path(job.timing_cache))
    if (engine := builder.build_serialized_network(network, config)) is None:
        sys.exit(1)  # the logger has said why
    Path(job.engine).write_bytes(engine)
    if timing_cache is not None:
        Path(job.timing_cache).write_bytes(timing_cache.serialize())
    return inputs, outputs


def _attach_timing_cache(config: Any, path: Path) -> Any:
    """A cache that is damaged, or from another version, is replaced by an empty one."""
    for content in (path.read_bytes() if path.exists() else b"", b""):
        cache = config.create_timing_cache(content)
        if cache is not None and config.set_timing_cache(cache, False):
            return cache
    return None


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "wb") as result:
        os.dup2(2, 1)  # The compiler inside TensorRT may print by itself.
        logging.basicConfig(level=logging.DEBUG, format=LINE_FORMAT)
        result.write(msgspec.json.encode(compile_graph(msgspec.json.decode(sys.argv[1], type=BuildJob))))
