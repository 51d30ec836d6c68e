"""The end of the verifier's graph. Input shapes say how much it computes and returns."""

from onnx import TensorProto

from blockdraft.bundle import contract
from blockdraft.export.graphs.graph import Graph
from blockdraft.export.graphs.layers import MASKED, Layers
from blockdraft.export.spec import Linear, Network


def write_head(graph: Graph, layers: Layers, hidden: str, network: Network, penalty: float) -> None:
    """Write the projection, the rules and the outputs. All of it works on flat tensors, [tokens, n]."""

    def flat_input(name: str) -> str:
        return graph.op("Flatten", graph.input(name), axis=2)

    def output(name: str, value: str, size: int | str, element: int = TensorProto.FLOAT) -> None:
        layers.unflatten_like(value, into=graph.output(name, ["batch", "block", size], element))

    states, projection = layers.scale(hidden, network.output_scale), network.projection
    logits = graph.fp32(layers.linear(states, projection, contract.LOGITS))
    unquantised = graph.stored[graph.weight(projection.weight, half=True)] if graph.is_int8 else None
    graph.fusion.extend(logits, logits, "head", penalty=penalty, unquantised=unquantised)
    wanted = (
        logits
        if graph.instrument
        else _first(graph, logits, graph.last_axis(graph.input(contract.ALL_LOGITS)))
    )
    output(contract.LOGITS, wanted, "vocabulary")

    # Rule lists are padded with the id of one spare column: ONNX would read -1 as the last real token.
    scores = graph.op("Pad", logits, graph.ints([0, 0, 0, 1]), graph.real(MASKED))
    if penalty != 1:
        penalised = flat_input(contract.PENALISED)
        lowered = _penalise(graph, graph.op("GatherElements", scores, penalised, axis=1), penalty)
        scores = graph.op("ScatterElements", scores, penalised, lowered, axis=1)
    banned = flat_input(contract.BANNED)
    floor = graph.op("Expand", graph.real(MASKED), graph.op("Shape", banned))
    scores = graph.op("ScatterElements", scores, banned, floor, axis=1)
    if network.first_timestamp is not None:
        scores = _within_ranges(graph, scores, flat_input(contract.ALLOWED_RANGES))
        graph.fusion.add("timestamps", weight=graph.store(projection.weight[network.first_timestamp :]))
    top_k = graph.last_axis(graph.input(contract.TOP_K))
    scores, ids = graph.multi_op("TopK", [scores, top_k], ["scores", "ids"], axis=1)

    named = flat_input(contract.NAMED_IDS)
    width = graph.op("Mul", graph.last_axis(contract.NAMED_IDS), graph.ints([len(projection.weight)]))
    total = _log_sum_exp(graph, _first(graph, logits, width))

    if graph.is_int8:  # most of INT8's error arises in the projection, so it only picks the candidates
        tokens = graph.op("Min", ids, graph.ints(len(projection.weight) - 1))  # not the spare column
        coarse = graph.op("GatherElements", logits, tokens, axis=1)
        fine, named_logits = (_unquantised(graph, states, projection, some) for some in (tokens, named))
        # The candidates hold most of the probability, so the sum takes their new logits too.
        old, new = (graph.op("Exp", graph.op("Sub", side, total)) for side in (coarse, fine))
        change = graph.op("ReduceSum", graph.op("Sub", new, old), graph.ints([1]))
        total = graph.op("Add", total, graph.op("Log", graph.op("Add", change, graph.real(1))))
        if penalty != 1:
            fine = graph.op("Where", graph.op("Equal", scores, coarse), fine, _penalise(graph, fine, penalty))
        scores = graph.op("Where", graph.op("Greater", scores, graph.real(MASKED)), fine, scores)
        scores, order = graph.multi_op("TopK", [scores, top_k], ["fine_scores", "fine_order"], axis=1)
        ids = graph.op("GatherElements", ids, order, axis=1)
    else:
        named_logits = graph.op("GatherElements", logits, named, axis=1)

    output(contract.BEST_SCORES, scores, "candidates")
    output(contract.BEST_IDS, ids, "candidates", TensorProto.INT64)
    output(contract.NAMED_LOGITS, named_logits, "named")
    output(contract.LOG_SUM_EXP, total, 1)
    output(contract.HIDDEN_STATES, graph.fp32(hidden), network.decoder.width)


def _within_ranges(graph: Graph, scores: str, ranges: str) -> str:
    """Ban the tokens outside both ranges, and those of the first if the timestamps outweigh its best."""
    ids, banned, bounds = graph.arange(scores, 1), graph.real(MASKED), graph.split(ranges, 4, axis=1)
    tokens, timestamps = (
        graph.op(
            "Where",
            graph.op("And", graph.op("GreaterOrEqual", ids, start), graph.op("Less", ids, stop)),
            scores,
            banned,
        )
        for start, stop in (bounds[:2], bounds[2:])
    )
    best = graph.op("ReduceMax", tokens, graph.ints([1]))
    is_outweighed = graph.op("Greater", _log_sum_exp(graph, timestamps), best)
    return graph.op("Max", graph.op("Where", is_outweighed, banned, tokens), timestamps)


def _first(graph: Graph, logits: str, count: str) -> str:
    return graph.op("Slice", logits, graph.ints([0]), count, graph.ints([1]))


def _penalise(graph: Graph, logits: str, penalty: float) -> str:
    return graph.op(
        "Where",
        graph.op("Less", logits, graph.real(0)),
        graph.op("Mul", logits, graph.real(penalty)),
        graph.op("Div", logits, graph.real(penalty)),
    )


def _log_sum_exp(graph: Graph, logits: str) -> str:
    """Write the log-sum-exp out in steps, since ONNX Runtime's ReduceLogSumExp takes ten times as long."""
    peak = graph.op("ReduceMax", logits, graph.ints([1]))
    total = graph.op("ReduceSum", graph.op("Exp", graph.op("Sub", logits, peak)), graph.ints([1]))
    return graph.op("Add", graph.op("Log", total), peak)


def _unquantised(graph: Graph, states: str, projection: Linear, tokens: str) -> str:
    """Compute the logits of a few tokens from FP16 weights."""
    rows = graph.op("Gather", graph.weight(projection.weight, half=True), tokens)
    logits = graph.op("Squeeze", graph.op("MatMul", rows, graph.unsqueeze(states, 2)), graph.ints([2]))
    if projection.bias is None:
        return logits
    return graph.op("Add", logits, graph.op("Gather", graph.weight(projection.bias), tokens))
