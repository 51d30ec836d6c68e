"""The neutral description of an encoder-decoder. Every family is read into it; the graphs come from it."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Weight = NDArray[np.float32]
Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]


@dataclass(frozen=True)
class Linear:
    weight: Weight  # [outputs, inputs]
    bias: Weight | None = None


@dataclass(frozen=True)
class Norm:
    """LayerNorm, or RMSNorm when there is no bias."""

    weight: Weight
    bias: Weight | None
    epsilon: float


@dataclass(frozen=True)
class Attention:
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    norm: Norm


@dataclass(frozen=True)
class FeedForward:
    up: Linear
    down: Linear
    norm: Norm
    gate: Linear | None = None  # with a gate: activation(gate) * up


@dataclass(frozen=True)
class Layer:
    self_attention: Attention
    cross_attention: Attention | None
    feed_forward: FeedForward


@dataclass(frozen=True, kw_only=True)
class Stack:
    embedding: Weight  # [vocabulary, width]
    layers: list[Layer]
    heads: int
    activation: Activation
    pre_norm: bool
    scale_scores: bool = True  # by 1 / sqrt(head size)
    embedding_scale: float = 1.0
    positions: Weight | None = None  # [limit, width]; row 0 belongs to the first token
    positionless_token: int | None = None  # gets no position vector
    relative_bias: Weight | None = None  # [heads, 2 * reach + 1], by key position minus query position
    embedding_norm: Norm | None = None
    final_norm: Norm | None = None

    @property
    def width(self) -> int:
        return int(self.embedding.shape[1])

    @property
    def head_size(self) -> int:
        return int(self.layers[0].self_attention.query.weight.shape[0]) // self.heads


@dataclass(frozen=True)
class Network:
    encoder: Stack
    decoder: Stack
    projection: Linear
    output_scale: float = 1.0  # applied to the decoder's states before the projection
