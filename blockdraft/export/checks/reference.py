"""Greedy decoding by `transformers` itself: the reference that a bundle is compared with."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache, EncoderDecoderCache

from blockdraft.bundle.manifest import GPU_INT8, Manifest
from blockdraft.export.readers.checkpoint import Checkpoint
from blockdraft.runtime.options import Options
from blockdraft.runtime.text.prompt import language_choice

# Closer logits than this are ordered by rounding, in `transformers` too. FP16's spacing at 100 is 0.06.
TIE_MARGINS = {"fp32": 1e-4, "fp16": 0.25, "int8": 1.0, GPU_INT8: 1.0}


@dataclass(frozen=True)
class Difference:
    index: int
    expected: int
    actual: int
    margin: float  # by which the checkpoint prefers its token; infinite if its rules forbid ours


@dataclass(frozen=True)
class Expected:
    output_ids: list[int]  # with the final EOS, if there is one
    scores: torch.Tensor  # [output, vocabulary], after the rules

    def first_difference(self, output_ids: list[int]) -> Difference | None:
        # Both sides stop at EOS or at one limit, so neither can be a proper prefix of the other.
        for index, (expected, actual) in enumerate(zip(self.output_ids, output_ids, strict=True)):
            if expected != actual:
                margin = self.scores[index, expected] - self.scores[index, actual]
                return Difference(index, expected, actual, float(margin))
        return None


class Reference:
    """Takes its rules from the checkpoint, not from the bundle, so that a misread rule shows."""

    def __init__(self, checkpoint: Checkpoint, manifest: Manifest, options: Options) -> None:
        self.model, self.tokenizer = checkpoint.model, checkpoint.tokenizer
        self._manifest = manifest
        self._marker = ""
        self.settings: dict[str, Any] = dict(checkpoint.task_settings)
        self.settings.pop("prefix", None)
        self.settings |= {"num_beams": 1, "num_beam_groups": 1, "num_return_sequences": 1, "do_sample": False}
        self._set_lengths(checkpoint.generation_settings(), options)
        self._set_languages(options)

    def tokenise(self, text: str) -> list[int]:
        limit = self._manifest.model.max_source_tokens
        prompt = self._marker + self._manifest.text.prefix + text
        return list(self.tokenizer(prompt, truncation=True, max_length=limit)["input_ids"])

    def decode(self, source_ids: list[int]) -> Expected:
        source = torch.tensor([source_ids])
        with warnings.catch_warnings(action="ignore"):  # advice on settings that the user did not choose
            output = self.model.generate(
                source,
                attention_mask=torch.ones_like(source),
                # The default cache is sized by T5's encoder, and overflows if the decoder is deeper.
                past_key_values=EncoderDecoderCache(DynamicCache(), DynamicCache()),
                use_cache=True,
                output_scores=True,
                return_dict_in_generate=True,
                **self.settings,
            )
        return Expected(output.sequences[0, 1:].tolist(), torch.cat(output.scores))

    def _set_lengths(self, settings: dict[str, Any], options: Options) -> None:
        limit = options.max_new_tokens or self._manifest.rules.max_new_tokens
        positions = self._manifest.model.decoder_positions
        if positions is not None and limit > positions:  # `transformers` would run off the table
            self.settings |= {"max_new_tokens": positions, "forced_eos_token_id": None}
        elif options.max_new_tokens or not settings.keys() & {"max_length", "max_new_tokens"}:
            self.settings["max_new_tokens"] = limit
        if options.min_new_tokens is not None:
            self.settings["min_new_tokens"] = options.min_new_tokens

    def _set_languages(self, options: Options) -> None:
        languages = self._manifest.text.languages
        source, target = language_choice(languages, options)
        if source is not None:
            self.tokenizer.src_lang = source
        if languages is None or target is None:
            return
        if languages.target_slot == "source":
            self._marker = f">>{target}<< "
        else:
            key = "forced_bos_token_id" if languages.target_slot == "forced_bos" else "decoder_start_token_id"
            self.settings[key] = languages.tokens[target]
