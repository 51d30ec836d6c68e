"""The two graphs of a model: an encoder that fills the cross-attention cache, and a block decoder."""

from collections.abc import Callable, Sequence
from functools import partial

from onnx import TensorProto

from blockdraft.bundle import contract
from blockdraft.export.graphs.graph import Graph, Shape, WeightFile
from blockdraft.export.graphs.head import write_head
from blockdraft.export.graphs.layers import Layers, Memory, attends_in_int8
from blockdraft.export.spec import Convolution, Network, Stack


def encoder_graph(network: Network, weights: WeightFile) -> Graph:
    graph, stack = Graph("encoder", weights), network.encoder
    layers, states = write_encoder(graph, stack, network.convolutions)
    name = graph.output(contract.ENCODER_STATES, ["batch", "source", stack.width])
    layers.unflatten(graph.fp32(states), stack.width, into=name)
    graph.fusion.add("output", input=states)
    write_cross_cache(graph, layers, states, network.decoder)
    return graph


def decoder_graph(network: Network, weights: WeightFile, repetition_penalty: float) -> Graph:
    graph = Graph("decoder", weights)
    layers, states = write_cached_decoder(graph, network.decoder, _tree_attention, network.alignment_heads)
    if layers.alignments:
        heads = graph.op("Concat", *layers.alignments, axis=1)
        name = graph.output(contract.ALIGNMENT, ["batch", "block", "source"])
        graph.op("ReduceMean", heads, graph.ints([1]), keepdims=0, into=name)
    write_head(graph, layers, states, network, repetition_penalty)
    return graph


def _tree_attention(graph: Graph, layers: Layers) -> tuple[str, str]:
    positions = graph.input(contract.POSITION_IDS)
    axes = contract.WINDOWED_MASK if graph.mixed else None
    visible = graph.input(contract.ATTENTION_MASK, axes, TensorProto.BOOL)
    bias = layers.mask(graph.unsqueeze(visible, 1))
    if layers.stack.relative_bias is not None:
        # Ancestors lie in order, so the position held in a visible slot is the count of those before it.
        counted = graph.op("Cast", visible, to=TensorProto.INT64)
        slot_positions = graph.op("CumSum", counted, graph.ints(2), exclusive=1)
        bias = layers.with_relative_bias(bias, positions, slot_positions)
    return positions, bias


def chain_attention(
    graph: Graph, layers: Layers, horizon: Callable[[str], str] = lambda positions: positions
) -> tuple[str, str]:
    """Return a chain's positions and bias. `horizon` gives the last cache slot that each may see."""
    positions = graph.op(
        "Add", graph.unsqueeze(contract.CACHE_POSITIONS, 1), graph.arange(contract.TOKENS, 1)
    )
    slots = graph.arange(contract.self_cache(0)[0], 2)
    visible = layers.mask(graph.op("LessOrEqual", slots, graph.unsqueeze(horizon(positions), 1, 3)))
    return positions, layers.with_relative_bias(visible, positions, slots)


def write_encoder(graph: Graph, stack: Stack, convolutions: Sequence[Convolution] = ()) -> tuple[Layers, str]:
    if convolutions:
        shape: Shape = ["batch", "source", convolutions[0].width]
        tokens = graph.input(contract.SOURCE_FEATURES, shape, TensorProto.FLOAT)
    else:
        tokens = graph.input(contract.SOURCE_IDS)
    layers = Layers(graph, stack, tokens)
    positions = graph.arange(tokens, 1)
    bias = source_mask(graph, layers, positions)
    bias = layers.with_relative_bias(bias, graph.unsqueeze(positions, 0), positions)
    states = layers.convolve(convolutions, positions) if convolutions else layers.embed(positions)
    for index, layer in enumerate(stack.layers):
        graph.scope = f"encoder.{index}"
        states = layers.self_attention(states, layer.self_attention, partial(as_memory, graph, bias))
        states = layers.feed_forward(states, layer.feed_forward)
    graph.scope = "encoder.output"
    return layers, layers.norm(states, stack.final_norm)


def write_cross_cache(graph: Graph, layers: Layers, states: str, decoder: Stack) -> None:
    to_heads = partial(layers.to_heads, heads=decoder.heads, size=decoder.head_size)
    for index, layer in enumerate(decoder.layers):
        assert layer.cross_attention is not None
        graph.scope = f"cross.{index}"
        keys, values = (
            graph.output(name, shape, graph.cache_type) for name, shape in cross_cache(decoder, index)
        )
        flat_keys = layers.linear(states, layer.cross_attention.key, "key")
        to_heads(graph.cached(flat_keys), length_last=True, into=keys)
        flat_values = layers.linear(states, layer.cross_attention.value, "value")
        to_heads(graph.cached(flat_values), into=values)
        graph.fusion.add(
            "store",
            keys=flat_keys,
            values=flat_values,
            layer=index,
            heads=decoder.heads,
            in_int8=attends_in_int8(graph, decoder) or None,
        )


def write_cached_decoder(
    graph: Graph,
    stack: Stack,
    attention: Callable[[Graph, Layers], tuple[str, str]],
    alignment_heads: Sequence[tuple[int, int]] = (),
) -> tuple[Layers, str]:
    """Write a decoder. `attention` gives each token's position, [batch, block], and its attention bias."""
    tokens, starts = graph.input(contract.TOKENS), graph.input(contract.CACHE_POSITIONS)
    layers = Layers(graph, stack, tokens)
    cache_shape: Shape = ["batch", stack.heads, "capacity", stack.head_size]
    positions, bias = attention(graph, layers)
    source = source_mask(graph, layers, graph.arange(contract.cross_cache(0)[1], 2))
    window = graph.last_axis(contract.ATTENTION_MASK) if graph.has_axis("window") else None

    def write(name: str, update: str) -> str:
        # TensorRT aliases the cache only if it is a graph input and the result is directly a graph output.
        cache = graph.input(name, cache_shape, graph.cache_type)
        result = graph.output(contract.updated(name), cache_shape, graph.cache_type)
        graph.op("TensorScatter", cache, update, starts, into=result)
        return graph.op("Slice", result, graph.ints([0]), window, graph.ints([2])) if window else result

    def remember(index: int, keys: str, values: str) -> Memory:
        keys, values = map(write, contract.self_cache(index), (keys, values))
        return as_memory(graph, bias, keys, values, index)

    states = layers.embed(positions)
    for index in range(len(stack.layers)):
        heads = [head for layer, head in alignment_heads if layer == index]
        states = write_decoder_layer(graph, layers, states, index, partial(remember, index), source, heads)
    graph.scope = "decoder.output"
    return layers, layers.norm(states, stack.final_norm)


def write_decoder_layer(
    graph: Graph,
    layers: Layers,
    states: str,
    index: int,
    remember: Callable[[str, str], Memory],
    source: str,
    alignment_heads: Sequence[int] = (),
) -> str:
    layer = layers.stack.layers[index]
    assert layer.cross_attention is not None
    graph.scope = f"decoder.{index}"
    keys, values = (graph.input(*tensor, graph.cache_type) for tensor in cross_cache(layers.stack, index))
    states = layers.self_attention(states, layer.self_attention, remember)
    memory = Memory(keys, values, source, index, alignment_heads)
    states = layers.cross_attention(states, layer.cross_attention, memory)
    return layers.feed_forward(states, layer.feed_forward)


def cross_cache(decoder: Stack, layer: int) -> list[tuple[str, Shape]]:
    """Return a layer's names and shapes. Keys have the source axis last, as each pass multiplies by them."""
    keys, values = contract.cross_cache(layer)
    return [
        (keys, ["batch", decoder.heads, decoder.head_size, "source"]),
        (values, ["batch", decoder.heads, "source", decoder.head_size]),
    ]


def source_mask(graph: Graph, layers: Layers, positions: str) -> str:
    lengths = graph.input(contract.SOURCE_LENGTHS)
    return layers.mask(graph.op("Less", positions, graph.unsqueeze(lengths, 1, 2, 3)))


def as_memory(graph: Graph, bias: str, keys: str, values: str, layer: int | None = None) -> Memory:
    return Memory(graph.op("Transpose", keys, perm=[0, 1, 3, 2]), values, bias, layer)
