"""Changes to a graph that only TensorRT needs. They are made as it is compiled, never in the bundle."""

import onnx
from onnx import TensorProto, helper

from blockdraft.engines.tensorrt.store import Profile

_Producers = dict[str, onnx.NodeProto]  # The key is the name of a value.


def pin_axes(model: onnx.ModelProto, profile: Profile) -> None:
    """An axis with one size becomes static. TensorRT updates a cache in place only if its capacity is."""
    for value in [*model.graph.input, *model.graph.output]:
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param and len(set(profile[axis.dim_param])) == 1:
                axis.dim_value = profile[axis.dim_param][0]
    # `Graph.last_axis` reads such a size for TopK. As a constant it cannot make an output data-dependent.
    shapes = {value.name: value.type.tensor_type.shape.dim for value in model.graph.input}
    for node in model.graph.node:
        reads_input = node.op_type == "Shape" and node.attribute and node.input[0] in shapes
        if reads_input and (size := shapes[node.input[0]][-1].dim_value):
            node.CopyFrom(helper.make_node("Constant", [], node.output, value_ints=[size]))


def accumulate_in_fp32(model: onnx.ModelProto, *, in_attention: bool = True) -> None:
    """TensorRT reads casts to FP32 around an FP16 product as a request for FP32 sums, and removes them.

    Attention counts as one product: its queries, keys and values are cast, and nothing within it is FP16.
    """
    inferred = onnx.shape_inference.infer_shapes(model).graph.value_info
    halves = {value.name for value in inferred if value.type.tensor_type.elem_type == TensorProto.FLOAT16}
    producers, nodes = {name: node for node in model.graph.node for name in node.output}, []
    scores = _attention_scores(producers)
    for node in model.graph.node:
        result, probs = node.output[0], node.input and _before_cast(producers, node.input[0], "Softmax")
        is_left_alone = not in_attention and (probs or result in scores)
        if node.op_type not in ("Gemm", "MatMul") or result not in halves or is_left_alone:
            nodes.append(node)
            continue
        bias = node.input.pop() if len(node.input) == 3 else None  # It would hide the pattern.
        for index, operand in enumerate(node.input):
            node.input[index] = f"{result}/operand.{index}"
            nodes.append(helper.make_node("Cast", [operand], [node.input[index]], to=TensorProto.FLOAT))
        node.output[0], product = f"{result}/sum", f"{result}/product" if bias else result
        nodes += [node, helper.make_node("Cast", node.output, [product], to=TensorProto.FLOAT16)]
        if bias:
            nodes.append(helper.make_node("Add", [product, bias], [result]))
        if probs:
            node.input[0] = probs
        if result in scores:
            scores[result].input[0] = node.output[0]
    _keep_used(model, nodes)


def read_whole_cache(model: onnx.ModelProto) -> None:
    """Attention reads every slot instead of a window of them, so its mask is as wide as the cache."""
    updated = {node.output[0] for node in model.graph.node if node.op_type == "TensorScatter"}
    slices = [node for node in model.graph.node if node.op_type == "Slice" and node.input[0] in updated]
    caches = {node.output[0]: node.input[0] for node in slices}
    for node in model.graph.node:
        node.input[:] = [caches.get(name, name) for name in node.input]
    for axis in (axis for value in model.graph.input for axis in value.type.tensor_type.shape.dim):
        if axis.dim_param == "window":
            axis.dim_param = "capacity"
    _keep_used(model, list(model.graph.node))


def _attention_scores(producers: _Producers) -> _Producers:
    """Return each FP16 product of queries and keys, with the node that adds its bias before a softmax."""
    sums = [producers[node.input[0]] for node in producers.values() if node.op_type == "Softmax"]
    return {
        scores: node
        for node in sums
        if node.op_type == "Add" and (scores := _before_cast(producers, node.input[0], "MatMul"))
    }


def _before_cast(producers: _Producers, name: str, op_type: str) -> str | None:
    """If this value is a cast of such an operation's result, return that result."""
    if name not in producers or producers[name].op_type != "Cast":
        return None
    source = producers[name].input[0]
    return source if source in producers and producers[source].op_type == op_type else None


def _keep_used(model: onnx.ModelProto, nodes: list[onnx.NodeProto]) -> None:
    graph, kept = model.graph, []
    used = {value.name for value in graph.output}
    for node in reversed(nodes):
        if used.intersection(node.output):
            used.update(node.input)
            kept.append(node)
    graph.CopyFrom(helper.make_graph(kept[::-1], graph.name, graph.input, graph.output, graph.initializer))
