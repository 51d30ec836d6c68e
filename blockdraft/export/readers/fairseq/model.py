"""fairseq weights as a `transformers` BART, whose layers are the same. Sizes come from the tensors."""

import re
from pathlib import Path
from typing import Any

import torch
import transformers

from blockdraft.errors import CheckpointError
from blockdraft.export.spec import sinusoids

BOS, PAD, EOS, UNKNOWN = range(4)
MAX_NEW_TOKENS = 200
COPY_WEIGHT = "decoder.copy_attn.weight"

_POSITION_OFFSET = 2  # fairseq and BART both keep two rows before the first token's
_IGNORED = re.compile(r".*\.(version|_float_tensor)|classification_heads\..*|" + re.escape(COPY_WEIGHT))
_ACTIVATIONS = {"gelu_accurate": "gelu_new", "gelu_fast": "gelu_new"}
_SIDES = ("encoder", "decoder")


def is_drafter(settings: dict[str, Any]) -> bool:
    return str(settings.get("arch")).lower().startswith("block")


def as_transformers(path: Path, stored: dict[str, torch.Tensor], settings: dict[str, Any]) -> Any:
    try:
        weights = _renamed(stored, settings)
        model = _empty_model(path, weights, settings)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise _unsupported(path, f"{error} is missing or malformed") from error
    for side in _SIDES:
        if f"model.{side}.layernorm_embedding.weight" not in weights:
            getattr(model.model, side).layernorm_embedding = torch.nn.Identity()
    expected = dict(model.named_parameters(remove_duplicate=False))
    if odd := sorted(expected.keys() ^ weights.keys()):
        cause = "lacks" if odd[0] in expected else "has the unknown weight"
        raise _unsupported(path, f"it {cause} {odd[0].removeprefix('model.')}")
    parameters: dict[int, torch.nn.Parameter] = {}  # tied weights stay one parameter
    for name, weight in weights.items():
        compared = slice("embed_" in name, None)  # the two sides may differ in vocabulary and length
        if weight.shape[compared] != expected[name].shape[compared]:
            raise _unsupported(path, f"{name.removeprefix('model.')} has the shape {list(weight.shape)}")
        if weight.data_ptr() not in parameters:
            parameters[weight.data_ptr()] = torch.nn.Parameter(
                weight.float().contiguous(), requires_grad=False
            )
        module, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(module), leaf, parameters[weight.data_ptr()])
    model.final_logits_bias = torch.zeros(1, model.config.vocab_size)
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=EOS, eos_token_id=EOS, pad_token_id=PAD, max_new_tokens=MAX_NEW_TOKENS
    )
    return model.eval()


def _renamed(stored: dict[str, torch.Tensor], settings: dict[str, Any]) -> dict[str, torch.Tensor]:
    weights = {}
    for name, weight in stored.items():
        if fused := re.fullmatch(r"(.*)\.in_proj_(weight|bias)", name):  # before fairseq 0.9
            for part, piece in zip("qkv", weight.chunk(3), strict=True):
                weights[f"model.{fused[1]}.{part}_proj.{fused[2]}"] = piece
        elif name in ("decoder.output_projection.weight", "decoder.embed_out"):
            weights["lm_head.weight"] = weight
        elif not _IGNORED.fullmatch(name):
            weights[f"model.{name}"] = weight
    embedding = weights["model.shared.weight"] = weights["model.decoder.embed_tokens.weight"]
    weights.setdefault("lm_head.weight", embedding)
    for side, setting in zip(_SIDES, ("max_source_positions", "max_target_positions"), strict=True):
        if f"{side}.embed_positions._float_tensor" in stored:
            length = min(int(settings.get(setting) or 1024), 2**14) + _POSITION_OFFSET
            weights[f"model.{side}.embed_positions.weight"] = torch.tensor(
                sinusoids(length, embedding.shape[1])
            )
    return weights


def _empty_model(path: Path, weights: dict[str, torch.Tensor], settings: dict[str, Any]) -> Any:
    pre_norm = {bool(settings.get(f"{side}_normalize_before")) for side in _SIDES}
    if len(pre_norm) > 1:
        raise _unsupported(path, "it normalises before its layers on one side only")
    vocabulary, width = weights["lm_head.weight"].shape
    activation = settings.get("activation_fn") or "relu"
    sizes: dict[str, Any] = {}
    for side in _SIDES:
        sizes[f"{side}_layers"] = sum(
            bool(re.fullmatch(rf"model\.{side}\..*\.fc1\.weight", name)) for name in weights
        )
        sizes[f"{side}_ffn_dim"] = len(weights[f"model.{side}.layers.0.fc1.weight"])
        sizes[f"{side}_attention_heads"] = int(settings[f"{side}_attention_heads"])
    configuration: Any = transformers.MBartConfig if pre_norm.pop() else transformers.BartConfig
    config = configuration(
        vocab_size=vocabulary,
        d_model=width,
        activation_function=_ACTIVATIONS.get(activation, activation),
        scale_embedding=not (is_drafter(settings) or settings.get("no_scale_embedding")),
        tie_word_embeddings=False,
        **sizes,
    )
    with torch.device("meta"):
        return transformers.AutoModelForSeq2SeqLM.from_config(config)


def _unsupported(path: Path, cause: str) -> CheckpointError:
    return CheckpointError(
        f"{path} is not a supported fairseq model: {cause}. Use a `transformer`, `bart` or `block` one."
    )
