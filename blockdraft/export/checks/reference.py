"""Decoding by `transformers` itself: the reference that a bundle is compared with."""

import warnings
from copy import deepcopy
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

from blockdraft.bundle.manifest import GPU_INT8, NO_LANGUAGE, Manifest, Rules
from blockdraft.engines.rows import Source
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
        self._checkpoint, self._manifest, self._options = checkpoint, manifest, options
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
        settings |= {"inputs": source, "attention_mask": torch.ones_like(source)}
        # The default cache is sized by T5's encoder, and overflows if the decoder is deeper.
        settings["past_key_values"] = EncoderDecoderCache(DynamicCache(), DynamicCache())
        return self._generate(settings, prompt.rules, 1, len(prompt.target_prefix))

    def transcribe(self, source: Source, prefix: list[int], language: str, rules: Rules) -> Expected:
        """Decode a window without timestamps. Only the length of `prefix` and its prompt are used."""
        speech, config = self._manifest.speech, deepcopy(self.model.generation_config)
        assert speech
        # Fine-tuning often saves a generation config without these, which `generate` then refuses.
        known: dict[str, Any] = {"no_timestamps_token_id": speech.no_timestamps}
        settings = self.settings | self._checkpoint.encoder_inputs(source)
        if speech.languages:
            known["lang_to_id"] = {f"<|{code}|>": token for code, token in speech.languages.items()}
            known |= {"task_to_id": speech.tasks, "is_multilingual": True}
            task = "translate" if self._options.translate or speech.translates else "transcribe"
            settings |= {"language": f"<|{language}|>", "task": task}
        vars(config).update(known | {key: value for key in known if (value := getattr(config, key, None))})
        if prompt := prefix[: prefix.index(rules.start_token or 0)]:
            settings["prompt_ids"] = torch.tensor(prompt)
        room = self.model.config.max_target_positions - len(prefix)
        settings["max_new_tokens"] = min(rules.max_new_tokens, room)
        settings |= {"generation_config": config, "return_timestamps": False}
        return self._generate(settings | {"force_unique_generate_call": True}, rules, len(prefix), 0)

    def logprobs(self, source: Source, prefix: list[int], output_ids: list[int]) -> list[float]:
        """Return the log-probability of each output token, with teacher forcing and no rules."""
        logits = self._checkpoint.logits(source, prefix + output_ids[:-1])[len(prefix) - 1 :]
        return list(logits.log_softmax(-1)[range(len(output_ids)), output_ids].tolist())

    def _generate(self, settings: dict[str, Any], rules: Rules, hidden: int, start: int) -> Expected:
        """The output follows `hidden` tokens of the decoder's input, and starts with `start` forced ones."""
        if self._options.bad_word:
            added = rules.banned_phrases[len(self._manifest.rules.banned_phrases) :]
            settings["bad_words_ids"] = [
                *(self.model.generation_config.bad_words_ids or []),
                *map(list, added),
            ]
        with warnings.catch_warnings(action="ignore"):  # advice on settings that the user did not choose
            output = self.model.generate(
                use_cache=True, output_scores=True, return_dict_in_generate=True, **settings
            )
        rows = output.sequences[:, hidden:].tolist()
        if settings["num_beams"] == 1:
            scores = torch.cat(output.scores)
            return Expected(rows[0], torch.cat([scores.new_zeros(start, scores.shape[1]), scores]), [])
        lengths = start + (output.beam_indices >= 0).sum(1)  # the rest is padding
        rows = [row[:length] for row, length in zip(rows, lengths.tolist(), strict=True)]
        return Expected(
            rows[0], torch.empty(0), list(zip(rows, output.sequences_scores.tolist(), strict=True))
        )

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
