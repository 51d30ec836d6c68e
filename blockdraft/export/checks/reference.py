"""Decoding by `transformers` itself: the reference that a bundle is compared with."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import (
    DynamicCache,
    EncoderDecoderCache,
    LogitsProcessorList,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from blockdraft.bundle.manifest import GPU_INT8, NO_LANGUAGE, Manifest
from blockdraft.export.readers.checkpoint import Checkpoint
from blockdraft.options import Options
from blockdraft.runtime.search.sampling import gumbel_noise
from blockdraft.text.languages import language_choice
from blockdraft.text.prompt import Prompt

# Closer logits than this are ordered by rounding, in `transformers` too. FP16's spacing at 100 is 0.06.
TIE_MARGINS = {"fp32": 1e-4, "fp16": 0.25, "int8": 1.0, GPU_INT8: 1.0}


@dataclass(frozen=True)
class Difference:
    index: int
    expected: int
    actual: int
    margin: float  # how far the checkpoint prefers its token, which is infinite if its rules forbid ours


@dataclass(frozen=True)
class Expected:
    output_ids: list[int]  # with the final EOS, if there is one
    scores: torch.Tensor  # [output, vocabulary], after the rules and any noise; of no use with beams
    beams: list[tuple[list[int], float]]  # the hypotheses of a beam search, with their scores

    def first_difference(self, output_ids: list[int]) -> Difference | None:
        # Both sides stop at EOS or at one limit, so neither can be a proper prefix of the other.
        for index, (expected, actual) in enumerate(zip(self.output_ids, output_ids, strict=True)):
            if expected != actual:
                margin = self.scores[index, expected] - self.scores[index, actual]
                return Difference(index, expected, actual, float(margin))
        return None


class Reference:
    """The checkpoint's own decoding. Its rules do not come from the bundle, so a misread rule shows."""

    def __init__(self, checkpoint: Checkpoint, manifest: Manifest, options: Options) -> None:
        self.model, self.tokenizer = checkpoint.model, checkpoint.tokenizer
        self._manifest, self._options = manifest, options
        self._marker, self._checkpoint_beams = "", checkpoint.generation_settings().get("num_beams", 1)
        self.settings: dict[str, Any] = dict(checkpoint.task_settings)
        self.settings.pop("prefix", None)
        self.settings |= {"num_beams": 1, "num_beam_groups": 1, "num_return_sequences": 1, "do_sample": False}
        self._set_lengths(checkpoint.generation_settings(), options)
        self._set_languages(options)
        self._set_search(options)

    def tokenise(self, text: str) -> list[int]:
        limit = self._manifest.model.max_source_tokens
        prompt = self._manifest.text.prefix + text
        prompt = prompt if prompt.startswith(self._marker.strip()) else self._marker + prompt
        return list(self.tokenizer(prompt, truncation=True, max_length=limit)["input_ids"])

    def decode(self, prompt: Prompt) -> Expected:
        """Decode a prompt. Its rules supply only the start token and the ids of the caller's banned words."""
        source, settings = torch.tensor([prompt.source_ids]), dict(self.settings)
        if prompt.target_prefix:
            settings["decoder_input_ids"] = torch.tensor([[prompt.rules.start_token, *prompt.target_prefix]])
            if self._options.max_new_tokens is None and "max_new_tokens" in settings:
                settings["max_new_tokens"] -= len(prompt.target_prefix)
        if self._options.bad_word:
            added = prompt.rules.banned_phrases[len(self._manifest.rules.banned_phrases) :]
            settings["bad_words_ids"] = [
                *(self.model.generation_config.bad_words_ids or []),
                *map(list, added),
            ]
        with warnings.catch_warnings(action="ignore"):  # advice on settings that the user did not choose
            output = self.model.generate(
                source,
                attention_mask=torch.ones_like(source),
                # The default cache is sized by T5's encoder, and overflows if the decoder is deeper.
                past_key_values=EncoderDecoderCache(DynamicCache(), DynamicCache()),
                use_cache=True,
                output_scores=True,
                return_dict_in_generate=True,
                **settings,
            )
        rows, start = output.sequences[:, 1:].tolist(), len(prompt.target_prefix)
        if settings["num_beams"] == 1:
            scores = torch.cat(output.scores)
            return Expected(rows[0], torch.cat([scores.new_zeros(start, scores.shape[1]), scores]), [])
        lengths = start + (output.beam_indices >= 0).sum(1)  # the rest is padding
        rows = [row[:length] for row, length in zip(rows, lengths.tolist(), strict=True)]
        return Expected(
            rows[0], torch.empty(0), list(zip(rows, output.sequences_scores.tolist(), strict=True))
        )

    def logprobs(self, prompt: Prompt, output_ids: list[int]) -> list[float]:
        """Return the log-probability of each output token, with teacher forcing and no rules."""
        decoder_ids = torch.tensor([[prompt.rules.start_token, *output_ids[:-1]]])
        logits = self.model(
            torch.tensor([prompt.source_ids]), decoder_input_ids=decoder_ids, use_cache=False
        ).logits[0]
        return list(logits.log_softmax(-1)[range(len(output_ids)), output_ids].tolist())

    def _set_search(self, options: Options) -> None:
        names = ("length_penalty", "early_stopping", "no_repeat_ngram_size", "repetition_penalty")
        self.settings |= {name: value for name in names if (value := getattr(options, name)) is not None}
        if options.repetition_penalty is not None:
            self.settings["repetition_penalty"] = float(options.repetition_penalty)
        if options.uses_beams:
            own = self._checkpoint_beams if options.num_beams == "auto" else options.num_beams
            self.settings |= {"num_beams": own, "num_return_sequences": options.num_hypotheses}
        if options.samples:  # by its own warpers, and our noise in place of its random draw
            warpers: list[Any] = [TemperatureLogitsWarper(float(options.temperature or 1))]
            warpers += [TopKLogitsWarper(options.top_k)] if options.top_k else []
            warpers += [] if options.top_p is None else [TopPLogitsWarper(options.top_p)]
            self.settings["logits_processor"] = LogitsProcessorList([*warpers, self._add_noise])

    def _add_noise(self, decoder_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        noise = gumbel_noise(self._options.seed or 0, decoder_ids.shape[1] - 1, np.arange(scores.shape[1]))
        return scores + torch.from_numpy(noise).to(scores)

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
        if languages is None:
            return
        if source is not None:
            if hasattr(self.tokenizer, "lang_code_to_token"):  # M2M100's knows only its original codes.
                token = self.tokenizer.convert_ids_to_tokens(languages.tokens[source])
                self.tokenizer.lang_code_to_token.setdefault(source, token)
                self.tokenizer.lang_token_to_id.setdefault(token, languages.tokens[source])
            self.tokenizer.src_lang = source
        if target == NO_LANGUAGE:
            if (
                self._manifest.rules.forced_bos in languages.tokens.values()
                and languages.target_slot != "source"
            ):
                self.settings["forced_bos_token_id"] = None
        elif target is not None and languages.target_slot == "source":
            self._marker = f"{languages.spelling(target)} "
        elif target is not None:
            key = "forced_bos_token_id" if languages.target_slot == "forced_bos" else "decoder_start_token_id"
            self.settings[key] = languages.tokens[target]
