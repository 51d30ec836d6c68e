"""The end of the verifier's graph: from states to the best tokens, so that logits never leave it."""

from onnx import TensorProto

from blockdraft.bundle import tensors
from blockdraft.export.graph import Graph, Shape
from blockdraft.export.layers import MASKED, Layers
from blockdraft.export.spec import Linear


def write_head(
    graph: Graph, layers: Layers, states: str, projection: Linear, candidates: int, penalty: float
) -> None:
    logits = layers.linear(states, projection, tensors.LOGITS)
    logits = layers.unflatten(logits, len(projection.weight), into=tensors.LOGITS)
    scores, count = _ruled(graph, logits, penalty), graph.ints([candidates])
    shape: Shape = ["batch", "block", candidates]
    best_scores, best_ids = (
        graph.output(tensors.BEST_SCORES, shape),
        graph.output(tensors.BEST_IDS, shape, TensorProto.INT64),
    )
    if not graph.is_int8:
        graph.multi_op("TopK", [scores, count], [best_scores, best_ids], axis=2)
        return
    # Most of INT8's error arises in this one product, so it only picks the candidates. They are scored again.
    scores, ids = graph.multi_op("TopK", [scores, count], ["rough_scores", "rough_ids"], axis=2)
    tokens = graph.op("Min", ids, graph.ints(len(projection.weight) - 1))  # not the spare column
    rows = graph.op("Gather", graph.weight(projection.weight, half=True), tokens)
    fine = graph.op("MatMul", rows, layers.unflatten(graph.full(states), layers.stack.width, 1))
    fine = graph.op("Squeeze", fine, graph.ints([3]))
    if projection.bias is not None:
        fine = graph.op("Add", fine, graph.op("Gather", graph.weight(projection.bias), tokens))
    scores = graph.op(
        "Add", scores, graph.op("Sub", fine, graph.op("GatherElements", logits, tokens, axis=2))
    )
    graph.multi_op("TopK", [scores, count], [best_scores, "best_order"], axis=2)
    graph.op("GatherElements", ids, "best_order", axis=2, into=best_ids)


def _ruled(graph: Graph, logits: str, penalty: float) -> str:
    """Apply the host's rule lists."""
    # Lists are padded with the id of one spare column: ONNX would read -1 as the last real token.
    scores = graph.op("Pad", logits, graph.ints([0, 0, 0, 0, 0, 1]), graph.real(MASKED))
    if penalty != 1:
        penalised = graph.input(tensors.PENALISED, ["batch", "block", "history"])
        seen = graph.op("GatherElements", scores, penalised, axis=2)
        lowered = graph.op(
            "Where",
            graph.op("Less", seen, graph.real(0)),
            graph.op("Mul", seen, graph.real(penalty)),
            graph.op("Div", seen, graph.real(penalty)),
        )
        scores = graph.op("ScatterElements", scores, penalised, lowered, axis=2)
    banned = graph.input(tensors.BANNED, ["batch", "block", "bans"])
    floor = graph.op("Expand", graph.real(MASKED), graph.op("Shape", banned))
    return graph.op("ScatterElements", scores, banned, floor, axis=2)
