"""Compile ONNX graphs with the real TensorRT-RTX builder. A script, since the builder can crash."""

import sys

import onnx
import tensorrt_rtx as trt

CAPACITY = 64  # TensorRT needs the cache's capacity to be static
RANGES = {
    "batch": (1, 1, 4),
    "source": (1, 16, 200),
    "block": (1, 5, 9),
    "draft": (1, 4, 8),
    "bans": (1, 4, 64),
    "history": (1, 8, 64),
}


def build(path):
    model = onnx.load(path)
    for value in [*model.graph.input, *model.graph.output]:
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param == "capacity":
                axis.dim_value = CAPACITY
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(model.SerializeToString()):
        sys.exit(f"{path}: {parser.get_error(0)}")
    profile, config = builder.create_optimization_profile(), builder.create_builder_config()
    for value in model.graph.input:
        axes = [RANGES.get(it.dim_param, (it.dim_value,) * 3) for it in value.type.tensor_type.shape.dim]
        profile.set_shape(value.name, *zip(*axes, strict=True))
    config.add_optimization_profile(profile)
    if (engine := builder.build_serialized_network(network, config)) is None:
        sys.exit(f"{path}: the build failed")
    print(engine.nbytes)


if __name__ == "__main__":
    for path in sys.argv[1:]:
        build(path)
