"""T5 1.0, T5 1.1, Flan-T5 and mT5."""

from typing import Any

from blockdraft.export.readers.modules import activation, array, linear, rms_norm
from blockdraft.export.spec import Attention, FeedForward, Layer, Network, Stack


def read_t5(model: Any) -> Network:
    scaled = getattr(model.config, "scale_decoder_outputs", False)  # T5 1.0 alone
    return Network(
        _stack(model.encoder, model.config),
        _stack(model.decoder, model.config),
        linear(model.lm_head),
        output_scale=model.config.d_model**-0.5 if scaled else 1.0,
    )


def _stack(stack: Any, config: Any) -> Stack:
    # Buckets stop changing beyond `reach`, so the row of one query in the middle covers every distance.
    reach = config.relative_attention_max_distance
    bias = stack.block[0].layer[0].SelfAttention.compute_bias(reach + 1, 2 * reach + 1)[0, :, reach]
    return Stack(
        embedding=array(stack.embed_tokens.weight),
        layers=[_layer(*block.layer) for block in stack.block],
        heads=config.num_heads,
        activation=activation(config.dense_act_fn),
        pre_norm=True,
        scale_scores=False,
        overflows=True,
        relative_bias=array(bias),
        final_norm=rms_norm(stack.final_layer_norm),
    )


def _layer(*parts: Any) -> Layer:
    own, *cross, last = parts
    dense = last.DenseReluDense
    gate, up = (linear(dense.wi_0), dense.wi_1) if hasattr(dense, "wi_0") else (None, dense.wi)
    return Layer(
        _attention(own.SelfAttention, own.layer_norm),
        _attention(cross[0].EncDecAttention, cross[0].layer_norm) if cross else None,
        FeedForward(linear(up), linear(dense.wo), rms_norm(last.layer_norm), gate),
    )


def _attention(module: Any, norm: Any) -> Attention:
    return Attention(linear(module.q), linear(module.k), linear(module.v), linear(module.o), rms_norm(norm))
