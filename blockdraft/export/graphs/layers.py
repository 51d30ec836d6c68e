"""Transformer layers as ONNX nodes.

States are flat, [batch * length, width], so that every projection is one Gemm on the weight as stored.
In mixed precision only matrix products and the caches are FP16: see `Graph.multi_op`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from blockdraft.bundle import contract
from blockdraft.export.graphs.graph import Graph
from blockdraft.export.graphs.projection import project
from blockdraft.export.spec import Attention, Convolution, FeedForward, Linear, Norm, Stack, Weight

MASKED = -1e9  # finite, so that no softmax row can become NaN
_HEADROOM = 64  # a power of two, so that scaling by it is exact


@dataclass(frozen=True)
class Memory:
    """What attention reads."""

    keys: str  # [batch, heads, head_size, length]
    values: str  # [batch, heads, length, head_size]
    bias: str  # broadcasts to [batch, heads, queries, length]
    layer: int | None = None  # the layer of the KV cache that holds them
    alignment_heads: Sequence[int] = ()


class Layers:
    """A writer of the layers of one stack over `tokens`, [batch, length], or features of that shape."""

    def __init__(self, graph: Graph, stack: Stack, tokens: str) -> None:
        self._graph = graph
        self.stack = stack
        self._tokens = tokens
        self._token_shape = graph.op("Shape", tokens)
        if tokens in (contract.SOURCE_FEATURES, contract.VERIFIER_STATES):
            self._token_shape = graph.op("Slice", self._token_shape, graph.ints([0]), graph.ints([2]))
        self.alignments: list[str] = []  # the alignment heads' attention, [batch, heads, length, source]
        self._shapes: dict[tuple[int, ...], str] = {}
        self._mask_and_columns: tuple[str, str]  # set by `with_relative_bias`

    def embed(self, positions: str) -> str:
        graph, stack = self._graph, self.stack
        table = graph.weight(stack.embedding, half=graph.precision != "fp32" and not graph.instrument)
        states = self.scale(graph.op("Gather", table, self._tokens), stack.embedding_scale)
        graph.fusion.add("lookup", states, table=graph.stored[table], scale=stack.embedding_scale)
        if stack.positions is not None:
            states = self.add_positions(states, stack.positions, positions, stack.positionless_token)
        return self.norm(self.flatten(states, stack.width), stack.embedding_norm)

    def convolve(self, convolutions: Sequence[Convolution], positions: str) -> str:
        """Embed features, as `embed` does tokens."""
        graph, stack = self._graph, self.stack
        states = graph.fusion.add("input", self._tokens, width=convolutions[0].width)
        for index, spec in enumerate(convolutions):
            axes, end = graph.ints([1, 2]), 2**31 - 1
            padded = graph.op("Pad", states, graph.ints([0, 1, 0, 0, 1, 0]))
            before = graph.op("Slice", padded, graph.ints([0, -spec.before]), graph.ints([-2, end]), axes)
            after = graph.op("Slice", padded, graph.ints([2, 0]), graph.ints([end, spec.after]), axes)
            unfolded = graph.op("Concat", before, states, *[after] * bool(spec.after), axis=2)
            graph.fusion.add("unfold", unfolded, input=states, before=spec.before, after=spec.after)
            outputs, inputs = spec.projection.weight.shape
            summed = self.linear(self.flatten(unfolded, inputs), spec.projection, f"convolution.{index}")
            states = graph.fusion.extend(graph.op("Gelu", summed), summed, activation="gelu")
            states = self.unflatten(states, outputs)
        assert stack.positions is not None
        return self.flatten(self.add_positions(states, stack.positions, positions), stack.width)

    def add_positions(self, states: str, table: Weight, positions: str, skipped: int | None = None) -> str:
        """Add position vectors to [batch, length, width]. Positions past the table share its last row."""
        graph = self._graph
        vectors = graph.op(
            "Gather", graph.weight(table), graph.op("Min", positions, graph.ints(len(table) - 1))
        )
        if skipped is not None:
            is_skipped = graph.unsqueeze(graph.op("Equal", self._tokens, graph.ints(skipped)), 2)
            vectors = graph.op("Where", is_skipped, graph.real(0), vectors)
        result = graph.op("Add", states, vectors)
        return graph.fusion.add(
            "lookup", result, input=states, table=graph.store(table), by_position=True, skipped_token=skipped
        )

    def flatten(self, states: str, width: int) -> str:
        graph = self._graph
        return graph.fusion.defer(graph.op("Reshape", states, graph.ints([-1, width])), states)

    def mask(self, visible: str) -> str:
        return self._graph.op("Where", visible, self._graph.real(0), self._graph.real(MASKED))

    def with_relative_bias(self, mask: str, queries: str, keys: str) -> str:
        """Add T5's bias for the positions `queries`, [batch or 1, queries], and `keys`, [..., length]."""
        graph, table = self._graph, self.stack.relative_bias
        if table is None:
            return mask
        reach = table.shape[1] // 2
        distance = graph.op("Sub", keys, graph.unsqueeze(queries, 2))
        column = graph.op("Add", distance, graph.ints(reach))
        column = graph.op("Min", graph.op("Max", column, graph.ints(0)), graph.ints(2 * reach))
        self._mask_and_columns = mask, column
        return self._relative_bias(table)

    def _relative_bias(self, table: Weight) -> str:
        graph, (mask, column) = self._graph, self._mask_and_columns
        bias = graph.op("Gather", graph.weight(table), column, axis=1)  # [heads, batch, queries, length]
        return graph.op("Add", graph.op("Transpose", bias, perm=[1, 0, 2, 3]), mask)

    def self_attention(self, states: str, spec: Attention, remember: Callable[[str, str], Memory]) -> str:
        """`remember` turns the new keys and values, [batch, heads, length, head_size], into all of them."""
        qkv = self.linear(self._enter(states, spec.norm), _fuse(spec.query, spec.key, spec.value), "self.qkv")
        heads = self.to_heads(qkv, 3 * self.stack.heads, self.stack.head_size)
        queries, keys, values = self._graph.split(heads, 3, axis=1)
        memory = remember(self._graph.cached(keys), self._graph.cached(values))
        return self._leave(states, self._attend(qkv, queries, memory, spec, "self"), spec.norm)

    def cross_attention(self, states: str, spec: Attention, memory: Memory) -> str:
        flat = self.linear(self._enter(states, spec.norm), spec.query, "cross.query")
        queries = self.to_heads(flat, self.stack.heads, self.stack.head_size)
        return self._leave(states, self._attend(flat, queries, memory, spec, "cross"), spec.norm)

    def feed_forward(self, states: str, spec: FeedForward) -> str:
        graph, activation = self._graph, self.stack.activation
        inputs = self._enter(states, spec.norm)
        relu = activation == "relu" and not spec.gate
        # With a ReLU or a gate, the update scales as `up` does. So FP16 holds it scaled down.
        fits = graph.precision == "fp16" and (relu or spec.gate is not None)
        headroom = _HEADROOM if self.stack.overflows and fits else 1
        hidden = self.linear(inputs, _divide(spec.up, headroom), "ff.up")
        if spec.gate:
            gate = self.linear(inputs, spec.gate, "ff.gate")
            gated = graph.op("Mul", self._activate(gate), hidden)
            hidden = graph.fusion.extend(gated, gate, activation=activation, gate=hidden)
        else:  # a ReLU is left to the next product
            hidden = graph.fusion.extend(
                hidden if relu else self._activate(hidden), hidden, activation=activation
            )
        assert headroom == 1 or spec.down.bias is None
        update = self.linear(hidden, spec.down, "ff.down", fp32=self.stack.overflows and not fits, relu=relu)
        return self._leave(states, self.scale(update, headroom), spec.norm)

    def linear(self, states: str, spec: Linear, part: str, *, fp32: bool = False, relu: bool = False) -> str:
        return project(self._graph, f"{self._graph.scope}.{part}", states, spec, fp32=fp32, relu=relu)

    def norm(self, states: str, spec: Norm | None, *, before_products: bool = False) -> str:
        if spec is None:
            return states
        graph, is_rms = self._graph, spec.bias is None
        weights = [graph.weight(array) for array in (spec.weight, spec.bias) if array is not None]
        result = graph.op(
            "RMSNormalization" if is_rms else "LayerNormalization",
            states,
            *weights,
            axis=-1,
            epsilon=spec.epsilon,
        )
        fused: dict[str, Any] = {
            "norm": "rms" if is_rms else "layer",
            "norm_weight": graph.store(spec.weight),
            "norm_bias": graph.store(spec.bias),
            "epsilon": spec.epsilon,
        }
        if before_products:
            return graph.fusion.defer(result, states, **fused)
        return graph.fusion.add("norm", result, input=states, **fused)

    def scale(self, states: str, factor: float) -> str:
        graph = self._graph
        return (
            states
            if factor == 1
            else graph.fusion.defer(graph.op("Mul", states, graph.real(factor)), states, scale=factor)
        )

    def unflatten(self, states: str, *sizes: int, into: str | None = None) -> str:
        """Reshape flat states to [batch, length, *sizes]."""
        graph = self._graph
        if sizes not in self._shapes:
            self._shapes[sizes] = graph.op("Concat", self._token_shape, graph.ints(list(sizes)), axis=0)
        return graph.fusion.defer(graph.op("Reshape", states, self._shapes[sizes], into=into), states)

    def unflatten_like(self, values: str, *, into: str) -> str:
        """Reshape flat values to [batch, length, n], where n is dynamic and may be 0."""
        graph = self._graph
        shape = graph.op("Concat", self._token_shape, graph.last_axis(values), axis=0)
        return graph.op("Reshape", values, shape, allowzero=1, into=into)

    def to_heads(
        self, states: str, heads: int, size: int, *, length_last: bool = False, into: str | None = None
    ) -> str:
        order = [0, 2, 3, 1] if length_last else [0, 2, 1, 3]
        return self._graph.op("Transpose", self.unflatten(states, heads, size), perm=order, into=into)

    def _attend(self, flat: str, queries: str, memory: Memory, spec: Attention, part: str) -> str:
        """Attend to `memory` and project the result. `flat` is the projection that `queries` come from."""
        graph, stack = self._graph, self.stack
        if stack.scale_scores:
            queries = self.scale(queries, stack.head_size**-0.5)
        site = f"{graph.scope}.{part}.scores"
        queries = graph.fp32(queries) if site in graph.tuning.fp32_sites else graph.cached(queries)
        graph.watch(site, queries, scores := graph.op("MatMul", queries, memory.keys))
        table, bias = stack.relative_bias if part == "self" else None, memory.bias
        if spec.relative_bias is not None:
            table, bias = spec.relative_bias, self._relative_bias(spec.relative_bias)
        probs = graph.op("Softmax", graph.op("Add", scores, bias), axis=-1)
        if heads := list(memory.alignment_heads):
            self.alignments.append(graph.op("Gather", probs, graph.ints(heads), axis=1))
        mixed = graph.op("MatMul", graph.cached(probs), memory.values)
        mixed = graph.op("Transpose", mixed, perm=[0, 2, 1, 3])
        mixed = graph.op("Reshape", mixed, graph.ints([-1, stack.heads * stack.head_size]))
        graph.fusion.add(
            "attention",
            mixed,
            input=flat,
            is_cross=part == "cross",
            layer=memory.layer,
            heads=stack.heads,
            scale=stack.head_size**-0.5 if stack.scale_scores else 1.0,
            relative_bias=graph.store(table),
            in_int8=(attends_in_int8(graph, stack) and (part == "cross" or memory.layer is None)) or None,
            alignment_heads=graph.store(np.array(heads)) if heads else None,
        )
        return self.linear(mixed, spec.output, f"{part}.output")

    def _activate(self, states: str) -> str:
        match self.stack.activation:
            case "relu":
                return self._graph.op("Relu", states)
            case "gelu":
                return self._graph.op("Gelu", states)
            case "gelu_tanh":
                return self._graph.op("Gelu", states, approximate="tanh")
            case "silu":
                return self._graph.op("Mul", states, self._graph.op("Sigmoid", states))

    def _enter(self, states: str, norm: Norm) -> str:
        return self.norm(states, norm, before_products=True) if self.stack.pre_norm else states

    def _leave(self, states: str, update: str, norm: Norm) -> str:
        states = self._graph.fusion.extend(self._graph.op("Add", states, update), update, residual=states)
        return states if self.stack.pre_norm else self.norm(states, norm)


def attends_in_int8(graph: Graph, stack: Stack) -> bool:
    return stack.int8_attention and graph.precision == "int8"


def _divide(spec: Linear, factor: int) -> Linear:
    if factor == 1:
        return spec
    scale = np.float32(1 / factor)
    return Linear(spec.weight * scale, None if spec.bias is None else spec.bias * scale)


def _fuse(*parts: Linear) -> Linear:
    weight = np.concatenate([part.weight for part in parts])
    if all(part.bias is None for part in parts):
        return Linear(weight)
    biases = [np.zeros(len(part.weight), np.float32) if part.bias is None else part.bias for part in parts]
    return Linear(weight, np.concatenate(biases))
