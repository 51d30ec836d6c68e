"""T5 1.0, T5 1.1, Flan-T5, ByT5, mT5 and UMT5."""

from dataclasses import replace
from typing import Any

from blockdraft.export.readers.modules import activation, array, linear, rms_norm
from blockdraft.export.spec import Attention, FeedForward, Layer, Network, Stack, Weight


def read_t5(model: Any) -> Network:
    scaled = getattr(model.config, "scale_decoder_outputs", False)  # T5 1.0 alone
    return Network(
        _stack(model.encoder, model.config),
        _stack(model.decoder, model.config),
        linear(model.lm_head),
        output_scale=model.config.d_model**-0.5 if scaled else 1.0,
    )


def _stack(stack: Any, config: Any) -> Stack:
    first, *others = (_relative_bias(block.layer[0].SelfAttention) for block in stack.block)
    return Stack(
        embedding=array(stack.embed_tokens.weight),
        layers=[_layer(bias, *block.layer) for block, bias in zip(stack.block, [None, *others], strict=True)],
        heads=config.num_heads,
        activation=activation(config.dense_act_fn),
        pre_norm=True,
        scale_scores=False,
        overflows=True,
        relative_bias=first,
        final_norm=rms_norm(stack.final_layer_norm),
    )


def _relative_bias(attention: Any) -> Weight | None:
    """Return a layer's bias table. UMT5 has one in every layer, and the others share the first layer's."""
    if not attention.has_relative_attention_bias:
        return None
    # Buckets stop changing beyond `reach`, so the row of one query in the middle covers every distance.
    reach = attention.relative_attention_max_distance
    return array(attention.compute_bias(reach + 1, 2 * reach + 1)[0, :, reach])


def _layer(bias: Weight | None, *parts: Any) -> Layer:
    own, *cross, last = parts
    dense = last.DenseReluDense
    gate, up = (linear(dense.wi_0), dense.wi_1) if hasattr(dense, "wi_0") else (None, dense.wi)
    return Layer(
        replace(_attention(own.SelfAttention, own.layer_norm), relative_bias=bias),
        _attention(cross[0].EncDecAttention, cross[0].layer_norm) if cross else None,
        FeedForward(linear(up), linear(dense.wo), rms_norm(last.layer_norm), gate),
    )


def _attention(module: Any, norm: Any) -> Attention:
    return Attention(linear(module.q), linear(module.k), linear(module.v), linear(module.o), rms_norm(norm))
