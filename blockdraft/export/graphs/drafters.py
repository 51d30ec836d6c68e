"""The graphs of drafters. Each decoder returns the best tokens and their probabilities at `reads`."""

from functools import partial

from onnx import TensorProto

from blockdraft.bundle import contract
from blockdraft.export.graphs.graph import Graph, Shape, WeightFile
from blockdraft.export.graphs.layers import MASKED, Layers
from blockdraft.export.graphs.network import (
    as_memory,
    chain_attention,
    cross_cache,
    source_mask,
    write_cached_decoder,
    write_cross_cache,
    write_decoder_layer,
    write_encoder,
)
from blockdraft.export.spec import Linear, Network, Weight
from blockdraft.export.trained_drafter import CANDIDATES, TrainedDrafter


def trained_encoder_graph(drafter: TrainedDrafter, weights: WeightFile) -> Graph:
    graph, bridge, decoder = Graph("encoder", weights), drafter.bridge, drafter.decoder
    if drafter.encoder is not None:
        layers, states = write_encoder(graph, drafter.encoder)
    else:
        layers = Layers(graph, decoder, graph.input(contract.SOURCE_IDS))
        states = graph.input(
            contract.VERIFIER_STATES, ["batch", "source", len(bridge.mean)], TensorProto.FLOAT
        )
        states = layers.flatten(graph.fusion.add("input", states, width=len(bridge.mean)), len(bridge.mean))
    graph.scope = "bridge"
    states = graph.fusion.defer(
        graph.op("Mul", graph.op("Sub", states, graph.weight(bridge.mean)), graph.weight(bridge.scale)),
        states,
        norm="affine",
        norm_weight=graph.store(bridge.scale),
        norm_bias=graph.store(-bridge.mean * bridge.scale),
    )
    states = layers.unflatten(layers.linear(states, bridge.projection, "projection"), decoder.width)
    states = layers.add_positions(states, bridge.positions, graph.arange(contract.SOURCE_IDS, 1))
    states = layers.norm(layers.flatten(states, decoder.width), bridge.norm)
    keys = graph.output(contract.POINTER_KEYS, cross_cache(decoder, 0)[0][1], graph.cache_type)
    pointer = graph.cached(layers.linear(states, drafter.pointer, "pointer"))
    layers.to_heads(pointer, decoder.heads, decoder.head_size, length_last=True, into=keys)
    graph.fusion.add("store", keys=pointer, values=pointer, layer=len(decoder.layers), heads=1)
    write_cross_cache(graph, layers, states, decoder)
    return graph


def trained_decoder_graph(drafter: TrainedDrafter, source_vocabulary: int, weights: WeightFile) -> Graph:
    graph, stack = Graph("decoder", weights), drafter.decoder
    reads = graph.input(contract.READS)
    source = graph.input(contract.SOURCE_IDS)
    keys = graph.input(contract.POINTER_KEYS, cross_cache(stack, 0)[0][1], graph.cache_type)

    def horizon(positions: str) -> str:
        """Masks see each other. Accepted tokens do not see them, and so can be cached."""
        end = graph.op("Add", graph.unsqueeze(contract.CACHE_POSITIONS, 1), _last_read(graph))
        is_mask = graph.op("Equal", contract.TOKENS, graph.ints(drafter.mask_token))
        return graph.op("Where", is_mask, end, positions)

    layers, states = write_cached_decoder(graph, stack, partial(chain_attention, horizon=horizon))
    states = layers.scale(_read(graph, layers, states), stack.width**-0.5)  # [batch, draft, width]
    projection = Linear(stack.embedding[drafter.shortlist], drafter.bias[drafter.shortlist])
    listed = _project(graph, layers, states, projection)
    graph.fusion.add("masks", token=drafter.mask_token)
    graph.fusion.add(
        "pointer",
        layer=len(stack.layers),
        shortlist=graph.store(drafter.shortlist),
        slots=graph.store(drafter.slots(source_vocabulary)),
        follow_bonus=float(drafter.follow_bonus[0]),
        max_token=drafter.mask_token - 1,
    )

    indices = graph.arange(source, 1)
    before = graph.op(
        "Gather", source, graph.op("Max", graph.op("Sub", indices, graph.ints(1)), graph.ints(0)), axis=1
    )
    current = graph.op("GatherElements", contract.TOKENS, reads, axis=1)
    follows = graph.op("Equal", graph.unsqueeze(before, 1), graph.unsqueeze(current, 2))
    bonus = graph.op("Where", follows, graph.weight(drafter.follow_bonus), graph.real(0))
    inside = graph.op("Less", indices, graph.unsqueeze(contract.SOURCE_LENGTHS, 1, 2))
    pointed = graph.op("MatMul", states, graph.op("Reshape", keys, graph.ints([0, stack.width, -1])))
    pointed = graph.op("Add", pointed, graph.op("Where", inside, bonus, graph.real(MASKED)))

    # A source position also gets its token's probability in the shortlist, or 0 if it is not listed.
    probs = graph.op("Softmax", graph.op("Concat", listed, pointed, axis=2), axis=-1)
    split, axis = graph.ints([len(drafter.shortlist)]), graph.ints([2])
    listed = graph.op("Slice", probs, graph.ints([0]), split, axis)
    pointed = graph.op("Slice", probs, split, graph.ints([2**31 - 1]), axis)
    source = graph.op("Expand", graph.unsqueeze(source, 1), graph.op("Shape", pointed))
    slots = graph.op("Gather", graph.constant(drafter.slots(source_vocabulary)), source)
    shared = graph.op(
        "GatherElements", graph.op("Pad", listed, graph.ints([0, 0, 0, 0, 0, 1])), slots, axis=2
    )
    pointed = graph.op("Where", inside, graph.op("Add", pointed, shared), graph.real(0))
    probs = graph.op("Concat", listed, pointed, axis=2)
    tokens = graph.op("Expand", graph.constant(drafter.shortlist), graph.op("Shape", listed))
    source = graph.op("Min", source, graph.ints(drafter.mask_token - 1))  # the two vocabularies may differ
    _select_best(graph, probs, graph.op("Concat", tokens, source, axis=2), drafter.candidates)
    return graph


def checkpoint_encoder_graph(network: Network, weights: WeightFile, *, copies: bool = False) -> Graph:
    graph, encoder = Graph("encoder", weights), network.encoder
    write_cross_cache(graph, *write_encoder(graph, encoder, network.convolutions), network.decoder)
    if copies:  # the fused engine keeps what the paper's masks attend to as one more layer of the cache
        add, positions = graph.fusion.add, graph.store(encoder.positions)
        values = add("lookup", "embedded", table=graph.store(encoder.embedding))
        keys = add("lookup", "placed", input=values, table=positions, by_position=True)
        add("store", keys=keys, values=values, layer=len(network.decoder.layers), heads=1)
    return graph


def shared_encoder_graph(network: Network, weights: WeightFile) -> Graph:
    """A sibling that has the verifier's encoder only projects that encoder's states."""
    graph, width = Graph("encoder", weights), network.encoder.width
    states = graph.input(contract.VERIFIER_STATES, ["batch", "source", width], TensorProto.FLOAT)
    layers = Layers(graph, network.decoder, states)
    states = layers.flatten(graph.fusion.add("input", states, width=width), width)
    write_cross_cache(graph, layers, states, network.decoder)
    return graph


def sibling_decoder_graph(network: Network, weights: WeightFile) -> Graph:
    graph = Graph("decoder", weights)
    graph.input(contract.READS)
    layers, states = write_cached_decoder(graph, network.decoder, chain_attention)
    states = layers.scale(_read(graph, layers, states), network.output_scale)
    _select_best(graph, graph.op("Softmax", _project(graph, layers, states, network.projection), axis=-1))
    return graph


def fairseq_decoder_graph(
    network: Network, copy: Weight | None, mask_token: int, weights: WeightFile
) -> Graph:
    """Write the paper's decoder. It attends both ways over the output and the masks, so it has no cache."""
    graph, stack, encoder = Graph("decoder", weights), network.decoder, network.encoder
    assert stack.positions is not None
    assert encoder.positions is not None
    tokens = graph.input(contract.TOKENS)
    graph.input(contract.READS)
    layers, indices = Layers(graph, stack, tokens), graph.arange(tokens, 1)
    visible = layers.mask(graph.op("LessOrEqual", indices, graph.unsqueeze(_last_read(graph), 1, 2)))
    source_indices = graph.arange(contract.cross_cache(0)[1], 2)
    source = source_mask(graph, layers, source_indices)
    states, table = graph.op("Gather", graph.weight(stack.embedding), tokens), graph.store(stack.embedding)
    if copy is None:
        graph.fusion.add("lookup", states, table=table)
    else:  # a mask starts as a mixture of the source's embeddings, chosen by its position
        positions = _rows(graph, stack.positions, indices)  # [block, width]
        graph.fusion.add("lookup", positions, table=graph.store(stack.positions), by_position=True)
        source_ids = graph.input(contract.SOURCE_IDS)
        embedded = graph.op("Gather", graph.weight(encoder.embedding), source_ids)
        keys = graph.op("Add", embedded, _rows(graph, encoder.positions, source_indices))
        queries = layers.linear(positions, Linear(copy), "copy")
        scores = graph.op("MatMul", queries, graph.op("Transpose", keys, perm=[0, 2, 1]))
        scores = graph.op("Add", scores, graph.op("Squeeze", source, graph.ints([1])))
        mixture = graph.op("MatMul", graph.op("Softmax", scores, axis=-1), embedded)
        is_mask = graph.op("Equal", tokens, graph.ints(mask_token))
        states = graph.op("Where", graph.unsqueeze(is_mask, 2), mixture, states)
        graph.fusion.add(
            "attention", mixture, input=queries, is_cross=True, layer=len(stack.layers), heads=1, scale=1
        )
        graph.fusion.add(
            "lookup", states, input=mixture, table=table, skipped_token=mask_token, replaces=True
        )
    for index in range(len(stack.layers)):
        states = layers.add_positions(layers.unflatten(states, stack.width), stack.positions, indices)
        states = layers.norm(layers.flatten(states, stack.width), None if index else stack.embedding_norm)
        states = write_decoder_layer(graph, layers, states, index, partial(as_memory, graph, visible), source)
    graph.scope = "decoder.output"
    states = _read(graph, layers, layers.norm(states, stack.final_norm))
    _select_best(graph, graph.op("Softmax", _project(graph, layers, states, network.projection), axis=-1))
    return graph


def _rows(graph: Graph, table: Weight, indices: str) -> str:
    """Look up positions in a table. Those past its end share its last row."""
    return graph.op("Gather", graph.weight(table), graph.op("Min", indices, graph.ints(len(table) - 1)))


def _last_read(graph: Graph) -> str:
    """Return where each row ends, [batch, 1]. What follows is padding."""
    return graph.op("Gather", contract.READS, graph.ints([-1]), axis=1)


def _read(graph: Graph, layers: Layers, states: str) -> str:
    blocks = layers.unflatten(states, layers.stack.width)
    return graph.fusion.defer(
        graph.op("GatherND", blocks, graph.unsqueeze(contract.READS, 2), batch_dims=1), states
    )


def _project(graph: Graph, layers: Layers, states: str, projection: Linear) -> str:
    logits = layers.linear(layers.flatten(states, layers.stack.width), projection, "logits")
    graph.fusion.extend(logits, logits, "head", gives_probs=True)
    shape = graph.op(
        "Concat", graph.op("Shape", contract.READS), graph.ints([len(projection.weight)]), axis=0
    )
    return graph.op("Reshape", logits, shape, into="logits")


def _select_best(graph: Graph, probs: str, tokens: str | None = None, count: int = CANDIDATES) -> None:
    """Output the best tokens. `tokens` gives each column's token, if that is not its index."""
    shape: Shape = ["batch", "draft", count]
    best = graph.output(contract.BEST_PROBS, shape)
    ids = graph.output(contract.BEST_IDS, shape, TensorProto.INT64)
    columns = ids if tokens is None else "best_columns"
    graph.multi_op("TopK", [probs, graph.ints([count])], [best, columns], axis=2)
    if tokens is not None:
        graph.op("GatherElements", tokens, columns, axis=2, into=ids)
