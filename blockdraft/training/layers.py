"""Run the layers of a network's description in PyTorch, as `export/graphs/layers.py` does in ONNX."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from blockdraft.export.graphs.layers import MASKED
from blockdraft.export.spec import Activation, Attention, FeedForward, Linear, Norm, Stack
from blockdraft.training.products import linear

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


class Tensors:
    """This holds a tensor for each array of a description, so that the description can be trained."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._pairs: dict[int, tuple[NDArray[Any], Tensor]] = {}

    def __getitem__(self, array: NDArray[Any]) -> Tensor:
        if id(array) not in self._pairs:
            self._pairs[id(array)] = array, torch.from_numpy(array).to(self.device)
        return self._pairs[id(array)][1]

    def store(self) -> None:
        """Write trained values back into the arrays."""
        for array, tensor in self._pairs.values():
            if tensor.requires_grad:
                array[...] = tensor.detach().cpu().numpy()


class Layers:
    def __init__(self, tensors: Tensors, stack: Stack, dropout: float) -> None:
        self._tensors, self._stack, self._dropout = tensors, stack, dropout

    def run(
        self,
        embedded: Tensor,
        positions: Tensor,
        visible: Tensor,
        source: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Run the stack on `embedded`, which is [batch, length, width].

        `positions` is [batch or 1, length], and `visible` is [batch or 1, length or 1, length]. For a
        decoder, `source` holds the encoder's states and says which of them are visible.
        """
        stack = self._stack
        states = embedded if stack.embedding_scale == 1 else embedded * stack.embedding_scale
        if stack.positions is not None:
            states = states + self.rows(stack.positions, positions)
        states = self.norm(states, stack.embedding_norm)
        bias = self._bias(stack.relative_bias, positions, visible)
        for layer in stack.layers:
            if (table := layer.self_attention.relative_bias) is not None:
                bias = self._bias(table, positions, visible)
            states = self._attend(states, layer.self_attention, None, bias)
            if layer.cross_attention and source:
                states = self._attend(states, layer.cross_attention, source[0], mask(source[1])[:, None])
            states = self._feed_forward(states, layer.feed_forward)
        return self.norm(states, stack.final_norm)

    def rows(self, table: NDArray[Any], positions: Tensor) -> Tensor:
        return functional.embedding(positions.clamp(max=len(table) - 1), self._tensors[table])

    def linear(self, states: Tensor, spec: Linear) -> Tensor:
        bias = None if spec.bias is None else self._tensors[spec.bias]
        return linear(states, self._tensors[spec.weight], bias)

    def norm(self, states: Tensor, spec: Norm | None) -> Tensor:
        if spec is None:
            return states
        weight = self._tensors[spec.weight]
        if spec.bias is None:
            return functional.rms_norm(states, weight.shape, weight, spec.epsilon)
        return functional.layer_norm(states, weight.shape, weight, self._tensors[spec.bias], spec.epsilon)

    def drop(self, states: Tensor) -> Tensor:
        """Apply dropout with one mask for each example, since random numbers are expensive on a CPU."""
        if not self._dropout or not torch.is_grad_enabled():
            return states
        return states * functional.dropout(torch.ones_like(states[:, :1]), self._dropout)

    def _bias(self, table: NDArray[Any] | None, positions: Tensor, visible: Tensor) -> Tensor:
        if table is None:
            return mask(visible)[:, None]
        reach = table.shape[1] // 2
        columns = (positions[:, None] - positions[..., None]).clamp(-reach, reach) + reach
        return mask(visible)[:, None] + functional.embedding(columns, self._tensors[table].T).movedim(-1, 1)

    def _attend(self, states: Tensor, spec: Attention, memory: Tensor | None, bias: Tensor) -> Tensor:
        stack, inputs = self._stack, self._enter(states, spec.norm)
        memory = inputs if memory is None else memory
        queries, keys, values = (
            self.linear(*pair).unflatten(-1, (stack.heads, -1)).transpose(1, 2)
            for pair in ((inputs, spec.query), (memory, spec.key), (memory, spec.value))
        )
        scale = None if stack.scale_scores else 1.0
        mixed = functional.scaled_dot_product_attention(queries, keys, values, bias, scale=scale)
        return self._leave(states, self.linear(mixed.transpose(1, 2).flatten(2), spec.output), spec.norm)

    def _feed_forward(self, states: Tensor, spec: FeedForward) -> Tensor:
        inputs = self._enter(states, spec.norm)
        hidden = _ACTIVATIONS[self._stack.activation](self.linear(inputs, spec.gate or spec.up))
        if spec.gate:
            hidden = hidden * self.linear(inputs, spec.up)
        return self._leave(states, self.linear(hidden, spec.down), spec.norm)

    def _enter(self, states: Tensor, norm: Norm) -> Tensor:
        return self.norm(states, norm) if self._stack.pre_norm else states

    def _leave(self, states: Tensor, update: Tensor, norm: Norm) -> Tensor:
        states = states + self.drop(update)
        return states if self._stack.pre_norm else self.norm(states, norm)


def mask(visible: Tensor) -> Tensor:
    """Return the bias that hides every score where `visible` is false."""
    return torch.where(visible, 0.0, MASKED)
