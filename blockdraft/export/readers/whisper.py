"""Whisper: BART's layers behind two convolutions, and the tokens of its prompt."""

from itertools import product
from typing import Any

import numpy as np
from msgspec import UNSET, UnsetType
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from blockdraft.bundle.manifest import Speech
from blockdraft.errors import CheckpointError
from blockdraft.export.readers.bart import read_layer
from blockdraft.export.readers.modules import activation, array, layer_norm
from blockdraft.export.spec import Convolution, Linear, Network, Stack


def read_whisper(model: Any) -> Network:
    config, encoder, decoder = model.config, model.model.encoder, model.model.decoder

    def stack(module: Any, heads: int, embedding: Any) -> Stack:
        return Stack(
            embedding=embedding,
            layers=[read_layer(layer) for layer in module.layers],
            heads=heads,
            activation=activation(config.activation_function),
            pre_norm=True,
            int8_attention=True,
            positions=array(module.embed_positions.weight),
            final_norm=layer_norm(module.layer_norm),
        )

    return Network(
        stack(encoder, config.encoder_attention_heads, np.zeros((1, config.d_model), np.float32)),
        stack(decoder, config.decoder_attention_heads, array(decoder.embed_tokens.weight)),
        Linear(array(model.proj_out.weight)),
        convolutions=_convolutions(encoder),
        first_timestamp=_no_timestamps(model) + 1,
        alignment_heads=_alignment_heads(model),
    )


def read_speech(name: str, model: Any, tokenizer: Any, network: Network) -> Speech | UnsetType:
    """Tokens come from the tokenizer, since fine-tuning often saves a generation config without them."""
    if not network.convolutions:
        return UNSET
    settings, vocabulary = model.generation_config.to_dict(), tokenizer.get_vocab()

    def token(*spellings: str) -> int:
        if found := [vocabulary[f"<|{each}|>"] for each in spellings if f"<|{each}|>" in vocabulary]:
            return int(found[0])
        raise CheckpointError(f"The tokenizer of {name} lacks <|{spellings[0]}|>. Save Whisper's own there.")

    if token("notimestamps") != _no_timestamps(model):
        raise CheckpointError(f"{name} has another Whisper's tokenizer. Save that of its own base there.")
    # The English models share GPT-2's vocabulary, in which this is the first special token.
    is_multilingual = settings.get("is_multilingual", token("endoftext") != 50256)
    codes = [code.strip("<|>") for code in settings.get("lang_to_id") or LANGUAGES] * is_multilingual
    languages = {code: token(code) for code in codes if f"<|{code}|>" in vocabulary}
    # An old generation config is a copy of config.json, which forces English whatever the model knows.
    forced = {each for _, each in settings.get("forced_decoder_ids") or () if settings.get("lang_to_id")}
    named = str(settings.get("language")).lower().strip("<|>")
    defaults = [
        TO_LANGUAGE_CODE.get(named, named),
        *(code for code in languages if languages[code] in forced),
    ]
    task = settings.get("task") or ("translate" if token("translate") in forced else None)
    return Speech(
        mel_bins=model.config.num_mel_bins,
        encoder_fingerprint=network.encoder_fingerprint(),
        languages=languages,
        tasks={"transcribe": token("transcribe"), "translate": token("translate")} if languages else {},
        default_language=next((code for code in defaults if code in languages), None),
        translates=bool(languages) and task == "translate",
        previous_text=token("startofprev"),
        no_speech=token("nospeech", "nocaptions"),
        no_timestamps=token("notimestamps"),
        max_initial_timestamp=settings.get("max_initial_timestamp_index"),
    )


def as_plain_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Whisper's forced ids are its prompt, and its `max_length` counts only what follows that."""
    lengths = {"max_new_tokens": settings["max_length"]} if "max_length" in settings else {}
    return lengths | {key: value for key, value in settings.items() if key != "forced_decoder_ids"}


def _no_timestamps(model: Any) -> int:
    """The vocabulary ends with a timestamp for each position of the source, and one for its end."""
    config = model.config
    stated = getattr(model.generation_config, "no_timestamps_token_id", None)
    return int(stated or config.vocab_size - config.max_source_positions - 2)


def _convolutions(encoder: Any) -> list[Convolution]:
    """A position has two frames. The first convolution gives both, and the second's stride joins them."""
    first, second = (
        Linear(array(module.weight.transpose(1, 2).flatten(1)), array(module.bias))  # frame by frame
        for module in (encoder.conv1, encoder.conv2)
    )
    bins, width = encoder.conv1.in_channels, encoder.conv2.in_channels
    both = np.vstack([np.pad(first.weight, ((0, 0), columns)) for columns in ((0, bins), (bins, 0))])
    return [
        Convolution(Linear(both, np.tile(array(encoder.conv1.bias), 2)), before=bins, after=bins),
        Convolution(second, before=width, after=0),
    ]


def _alignment_heads(model: Any) -> list[tuple[int, int]]:
    """Without a list that suits this decoder, as after distillation, every head of its later half serves."""
    layers, heads = model.config.decoder_layers, model.config.decoder_attention_heads
    listed = [
        (layer, head) for layer, head in getattr(model.generation_config, "alignment_heads", None) or ()
    ]
    is_valid = listed and all(0 <= layer < layers and 0 <= head < heads for layer, head in listed)
    return listed if is_valid else list(product(range(layers // 2, layers), range(heads)))
