"""A LoRA adapter, merged into its base by `peft`."""

import re
import warnings
from collections import Counter
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from blockdraft.errors import CheckpointError

ADAPTER_CONFIG = "adapter_config.json"

_WRAPPERS = re.compile(r"^base_model\.model\.|\.(base_layer|token_adapter|modules_to_save|original_module)")
_PROBED_TOKENS = 64
_TOLERANCE = 1e-3  # This is a share of the largest logit.


def base_of(name: str, config: dict[str, Any]) -> str:
    if any(Path(name).glob("model*.safetensors")):  # saved beside its adapter
        return name
    if not (base := config.get("base_model_name_or_path")):
        raise CheckpointError(f"The adapter {name} names no base model. Give one to `export` with --base.")
    return str(base)


def merged(model: Any, name: str, revision: str | None) -> Any:
    import peft

    config = peft.PeftConfig.from_pretrained(name, revision=revision)
    if config.is_prompt_learning:
        raise CheckpointError(
            f"{name} is an adapter that adds virtual tokens, which cannot be merged into weights. "
            "Fine-tune with LoRA instead."
        )
    trained = _trained_tokens(config)
    saved = peft.load_peft_weights(name, device="cpu", revision=revision)
    own_rows = len(model.get_input_embeddings().weight)
    if (rows := _table_rows(model, saved) or max(own_rows, max(trained, default=0) + 1)) != own_rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    with warnings.catch_warnings(record=True, action="always") as caught:
        adapted = peft.PeftModel.from_pretrained(model, name, revision=revision).eval()
        if any("missing adapter keys" in str(warning.message) for warning in caught or ()):
            raise CheckpointError(
                f"{name} lacks weights for some layers of its base. Give the model that it was trained on to "
                "`export` with --base, or save it again."
            )
        ids = torch.tensor([[*trained, *range(8)][-_PROBED_TOKENS:]])
        expected = _logits(adapted.get_base_model(), ids)  # Its wrapper may assume a source of text.
        _untie(adapted)
        model = adapted.merge_and_unload(safe_merge=True)
    if (_logits(model, ids) - expected).abs().max() > _TOLERANCE * expected.abs().max():
        raise CheckpointError(
            f"peft gives other logits for {name} once it has merged it. Fine-tune with plain LoRA instead."
        )
    return model


def _trained_tokens(config: Any) -> list[int]:
    indices = getattr(config, "trainable_token_indices", None) or getattr(config, "token_indices", None) or []
    return list(chain(*indices.values()) if isinstance(indices, dict) else indices)


def _table_rows(model: Any, saved: dict[str, torch.Tensor]) -> int | None:
    """Return the vocabulary's size, if the adapter holds a whole embedding or head. Tokens may be added."""
    tables = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    parameters = model.named_parameters(remove_duplicate=False)
    names = {name for name, weight in parameters if any(weight is table for table in tables)}
    return next((len(weight) for key, weight in saved.items() if _WRAPPERS.sub("", key) in names), None)


def _untie(adapted: Any) -> None:
    """Merging adds in place, and must not reach the other users of a tied weight."""
    uses = Counter(weight.data_ptr() for _, weight in adapted.named_parameters(remove_duplicate=False))
    for key, module in adapted.named_modules():
        if key.endswith(".base_layer") and uses[module.weight.data_ptr()] > 1:
            module.weight = torch.nn.Parameter(module.weight.clone())


def _logits(model: Any, ids: torch.Tensor) -> Any:
    config, source = model.config, {"input_ids": ids}
    if config.model_type == "whisper":
        angles = torch.arange(config.num_mel_bins * 2 * config.max_source_positions)
        source = {"input_features": angles.sin().reshape(1, config.num_mel_bins, -1)}
    with torch.no_grad():
        return model(**source, decoder_input_ids=ids).logits
