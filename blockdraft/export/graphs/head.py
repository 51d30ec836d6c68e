"""The end of the verifier's graph: from states to the best tokens, so that logits never leave it."""

from onnx import TensorProto

from blockdraft.bundle import contract
from blockdraft.export.graphs.graph import Graph, Shape
from blockdraft.export.graphs.layers import MASKED, Layers
from blockdraft.export.spec import Linear


def write_head(
    graph: Graph, layers: Layers, states: str, projection: Linear, candidates: int, penalty: float
) -> None:
    """All of it works on flat states, [tokens, n]."""
    logits = layers.linear(states, projection, contract.LOGITS)
    if graph.probe:
        layers.unflatten(logits, len(projection.weight), into=contract.LOGITS)
    count = graph.ints([candidates])
    scores, ids = graph.multi_op(
        "TopK", [_ruled(graph, layers, logits, penalty), count], ["scores", "ids"], axis=1
    )
    if graph.is_int8:  # most of INT8's error arises in the projection, so it only picks the candidates
        scores = graph.op("Add", scores, _corrections(graph, states, projection, logits, ids))
        scores, order = graph.multi_op("TopK", [scores, count], ["fine_scores", "fine_order"], axis=1)
        ids = graph.op("GatherElements", ids, order, axis=1)
    shape: Shape = ["batch", "block", candidates]
    layers.unflatten(scores, candidates, into=graph.output(contract.BEST_SCORES, shape))
    layers.unflatten(ids, candidates, into=graph.output(contract.BEST_IDS, shape, TensorProto.INT64))


def _ruled(graph: Graph, layers: Layers, logits: str, penalty: float) -> str:
    """Apply the host's rule lists."""

    def flat_input(name: str, axis: str) -> str:
        return layers.pack(graph.op("Flatten", graph.input(name, ["batch", "block", axis]), axis=2))

    # Lists are padded with the id of one spare column: ONNX would read -1 as the last real token.
    scores = graph.op("Pad", logits, graph.ints([0, 0, 0, 1]), graph.real(MASKED))
    if penalty != 1:
        penalised = flat_input(contract.PENALISED, "history")
        seen = graph.op("GatherElements", scores, penalised, axis=1)
        lowered = graph.op(
            "Where",
            graph.op("Less", seen, graph.real(0)),
            graph.op("Mul", seen, graph.real(penalty)),
            graph.op("Div", seen, graph.real(penalty)),
        )
        scores = graph.op("ScatterElements", scores, penalised, lowered, axis=1)
    banned = flat_input(contract.BANNED, "bans")
    floor = graph.op("Expand", graph.real(MASKED), graph.op("Shape", banned))
    return graph.op("ScatterElements", scores, banned, floor, axis=1)


def _corrections(graph: Graph, states: str, projection: Linear, logits: str, ids: str) -> str:
    """What the logits of `ids` lack of their value without quantisation."""
    tokens = graph.op("Min", ids, graph.ints(len(projection.weight) - 1))  # not the spare column
    rows = graph.op("Gather", graph.weight(projection.weight, half=True), tokens)
    fine = graph.op("Squeeze", graph.op("MatMul", rows, graph.unsqueeze(states, 2)), graph.ints([2]))
    if projection.bias is not None:
        fine = graph.op("Add", fine, graph.op("Gather", graph.weight(projection.bias), tokens))
    return graph.op("Sub", fine, graph.op("GatherElements", logits, tokens, axis=1))
