"""Tiny random Whispers, whose window is two seconds, and sounds for them to hear."""

import json
import wave

import numpy as np
import tokenizers
import transformers as hf

from tests.tiny import _trained_bpe, edit_json, randomise

RATE = 16_000
POSITIONS = 100
LANGUAGES = ["en", "zh", "de", "es"]
_TASKS = ["translate", "transcribe", "startoflm", "startofprev", "nospeech", "notimestamps"]
_SIZES = {
    "d_model": 32,
    "num_mel_bins": 80,
    "encoder_layers": 2,
    "decoder_layers": 3,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 40,
    "max_source_positions": POSITIONS,
    "max_target_positions": 96,
}


def save_whisper(folder, seed=0, config=None, multilingual=True, **generation):
    """Write a checkpoint laid out as OpenAI's are, whose `generation_config.json` holds `generation`."""
    sizes = _SIZES | (config or {})
    special = [f"<|{name}|>" for name in ("endoftext", "startoftranscript", *LANGUAGES, *_TASKS)]
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe = _trained_bpe(byte_level, [], 320, initial_alphabet=byte_level.alphabet())
    ids = {name.strip("<|>"): token for token, name in enumerate(special, len(bpe["vocab"]))}
    bpe["vocab"] |= dict(zip(special, ids.values(), strict=True))
    tokenizer = hf.WhisperTokenizer(**bpe, additional_special_tokens=special[1:])
    tokenizer.save_pretrained(folder)
    seconds = sizes["max_source_positions"] // 50
    hf.WhisperFeatureExtractor(sizes["num_mel_bins"], chunk_length=seconds).save_pretrained(folder)
    ends = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), ids["endoftext"])
    ends["decoder_start_token_id"] = ids["startoftranscript"]
    vocabulary = ids["notimestamps"] + sizes["max_source_positions"] + 2
    model = hf.WhisperForConditionalGeneration(hf.WhisperConfig(vocab_size=vocabulary, **sizes, **ends))
    randomise(model, seed)
    model.model.encoder.embed_positions.weight.data *= 0.3  # The sound then matters more than the position.
    model.generation_config = hf.GenerationConfig(**ends)
    model.save_pretrained(folder)
    settings = ends | {
        "alignment_heads": [[sizes["decoder_layers"] - 1, 1], [0, 2]],
        "begin_suppress_tokens": [bpe["vocab"]["Ġ"], ids["endoftext"]],
        "suppress_tokens": [1, 2, 7, ids["startoftranscript"], *(ids[name] for name in _TASKS[:-1])],
        "is_multilingual": multilingual,
        "max_initial_timestamp_index": 10,
        "max_length": 24,
        "no_timestamps_token_id": ids["notimestamps"],
        "prev_sot_token_id": ids["startofprev"],
        "forced_decoder_ids": [[1, None], [2, ids["transcribe"]]]
        if multilingual
        else [[1, ids["notimestamps"]]],
    }
    if multilingual:
        settings["lang_to_id"] = {f"<|{code}|>": ids[code] for code in LANGUAGES}
        settings["task_to_id"] = {name: ids[name] for name in _TASKS[:2]}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    edit_json(folder / "generation_config.json", **generation)
    return folder


def sound(seconds, seed=0):
    """Return tones that change five times a second, with a pause now and then."""
    random, time = np.random.default_rng(seed), np.arange(RATE // 5) / RATE
    pieces = [
        np.sin(2 * np.pi * np.outer(time, random.uniform(100, 4000, 3))).mean(1)
        * random.choice([0.01, 0.3, 0.5])
        for _ in range(int(seconds * 5) + 1)
    ]
    return np.concatenate(pieces)[: int(seconds * RATE)].astype(np.float32)


def save_wav(path, samples, rate=RATE):
    with wave.open(str(path), "wb") as file:
        file.setparams((1 if samples.ndim == 1 else samples.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes((samples * 32767).astype("<i2").tobytes())
    return path
