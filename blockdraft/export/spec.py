"""The neutral description of an encoder-decoder. Every family is read into it; the graphs come from it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, is_dataclass
from typing import Literal

import numpy as np
import xxhash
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
    relative_bias: Weight | None = None  # this layer's own, in place of its stack's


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
    overflows: bool = False  # whether its feed-forward outputs can be too large for FP16
    int8_attention: bool = False  # whether the fused engine, in INT8, quantises it too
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
class Convolution:
    """A projection of a position's columns, with the last of the one before and the first of the next."""

    projection: Linear
    before: int
    after: int

    @property
    def width(self) -> int:
        return int(self.projection.weight.shape[1]) - self.before - self.after


@dataclass(frozen=True)
class Network:
    encoder: Stack
    decoder: Stack
    projection: Linear
    output_scale: float = 1.0  # applied to the decoder's states before the projection
    # Only a model of speech has the rest. Convolutions, each with a GELU, replace its encoder's embedding.
    convolutions: list[Convolution] = field(default_factory=list)
    first_timestamp: int | None = None
    alignment_heads: list[tuple[int, int]] = field(default_factory=list)  # by layer and head

    def fingerprint(self) -> str:
        """Return a checksum of the trained weights, without tables whose rounding varies by platform."""
        stacks = [[stack.embedding, stack.layers] for stack in (self.encoder, self.decoder)]
        return _checksum([stacks, self.convolutions])

    def encoder_fingerprint(self) -> str:
        return _checksum([self.convolutions, self.encoder])


def _checksum(part: object) -> str:
    digest = xxhash.xxh3_64()
    for weight in weights_of(part):
        digest.update(np.ascontiguousarray(weight).data)
    return digest.hexdigest()


def weights_of(part: object) -> Iterator[Weight]:
    """Yield every array within a description, in the order of its fields."""
    if isinstance(part, np.ndarray):
        yield part
    elif isinstance(part, list) or is_dataclass(part):
        for child in part if isinstance(part, list) else vars(part).values():
            yield from weights_of(child)


def sinusoids(length: int, width: int) -> Weight:
    """Return fairseq's table of positions, which has all the sines and then all the cosines."""
    half = width // 2
    frequencies = np.exp(np.arange(half, dtype=np.float32) * np.float32(-np.log(10000) / (half - 1)))
    angles = np.outer(np.arange(length, dtype=np.float32), frequencies)
    table: Weight = np.concatenate([np.sin(angles), np.cos(angles)], axis=1, dtype=np.float32)
    return np.pad(table, ((0, 0), (0, width % 2)))
