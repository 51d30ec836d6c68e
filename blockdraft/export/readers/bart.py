"""BART and the families that share its layers. They differ in norms and position tables."""

import math
from collections.abc import Callable
from typing import Any

from blockdraft.export.readers.modules import activation, array, layer_norm, linear
from blockdraft.export.spec import Attention, FeedForward, Layer, Linear, Network, Stack


def read_bart(model: Any) -> Network:
    return _network(model, lambda table: table.weight[table.offset :], pre_norm=False)


def read_mbart(model: Any) -> Network:
    return _network(model, lambda table: table.weight[table.offset :], pre_norm=True)


def read_marian(model: Any) -> Network:
    return _network(model, lambda table: table.weight, pre_norm=False)


def read_pegasus(model: Any) -> Network:
    return _network(model, lambda table: table.weight, pre_norm=True)


def read_m2m100(model: Any) -> Network:
    """Read M2M100 or NLLB, whose positions count from just past the pad token's id."""
    pad = model.config.pad_token_id
    return _network(model, lambda table: table.weights[pad + 1 :], pre_norm=True, positionless_token=pad)


def _network(
    model: Any, positions: Callable[[Any], Any], *, pre_norm: bool, positionless_token: int | None = None
) -> Network:
    config = model.config

    def stack(module: Any, heads: int) -> Stack:
        embedding_norm = getattr(module, "layernorm_embedding", None)
        return Stack(
            embedding=array(module.embed_tokens.weight),
            layers=[read_layer(layer) for layer in module.layers],
            heads=heads,
            activation=activation(config.activation_function),
            pre_norm=pre_norm,
            embedding_scale=math.sqrt(config.d_model) if config.scale_embedding else 1.0,
            positions=array(positions(module.embed_positions)),
            positionless_token=positionless_token,
            embedding_norm=layer_norm(embedding_norm) if hasattr(embedding_norm, "weight") else None,
            final_norm=layer_norm(module.layer_norm) if pre_norm else None,
        )

    bias = getattr(model, "final_logits_bias", None)
    return Network(
        stack(model.model.encoder, config.encoder_attention_heads),
        stack(model.model.decoder, config.decoder_attention_heads),
        Linear(array(model.lm_head.weight), array(bias[0]) if bias is not None and bias.any() else None),
    )


def read_layer(layer: Any) -> Layer:
    cross = getattr(layer, "encoder_attn", None)
    return Layer(
        _attention(layer.self_attn, layer.self_attn_layer_norm),
        _attention(cross, layer.encoder_attn_layer_norm) if cross else None,
        FeedForward(linear(layer.fc1), linear(layer.fc2), layer_norm(layer.final_layer_norm)),
    )


def _attention(module: Any, norm: Any) -> Attention:
    query, key, value, output = map(linear, (module.q_proj, module.k_proj, module.v_proj, module.out_proj))
    return Attention(query, key, value, output, layer_norm(norm))
