"""Checkpoints of random FP32 weights in the shapes of Marian and NLLB-600M, and inputs for them.

They time plain decoding only: random weights say nothing of drafting.
"""

import random
from pathlib import Path
from typing import NamedTuple

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import BartConfig, BartForConditionalGeneration, GenerationConfig, PreTrainedTokenizerFast

from blockdraft.checkpoints import cache_folder

OUTPUT_TOKENS = 32  # Random weights never end an output, so each has this length.

_SPECIAL = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
_SOURCE_TOKENS = (16, 40)


class Shape(NamedTuple):
    width: int
    layers: int  # The encoder has this many, and so has the decoder.
    vocabulary: int

    def checkpoint(self) -> Path:
        """Return its folder in Blockdraft's cache, where it is written once."""
        folder = cache_folder() / "shapes" / "-".join(map(str, self))
        if not (folder / "tokenizer.json").exists():
            self._model().save_pretrained(folder)
            self._tokenizer().save_pretrained(folder)
        return folder

    def inputs(self, count: int) -> list[str]:
        rng = random.Random(0)
        lengths = [rng.randint(*_SOURCE_TOKENS) for _ in range(count)]
        return [" ".join(f"w{rng.randrange(4, self.vocabulary)}" for _ in range(size)) for size in lengths]

    def _model(self) -> BartForConditionalGeneration:
        sizes = {"layers": self.layers, "attention_heads": self.width // 64, "ffn_dim": 4 * self.width}
        settings = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
        settings["normalize_before"] = False  # CTranslate2's converter reads this.
        torch.manual_seed(0)
        model = BartForConditionalGeneration(
            BartConfig(
                vocab_size=self.vocabulary, d_model=self.width, max_position_embeddings=512, **settings
            )
        )
        model.generation_config = GenerationConfig(
            decoder_start_token_id=2,
            pad_token_id=1,
            eos_token_id=2,
            min_new_tokens=OUTPUT_TOKENS,
            max_new_tokens=OUTPUT_TOKENS,
        )
        return model

    def _tokenizer(self) -> PreTrainedTokenizerFast:
        words = [*_SPECIAL.values(), *(f"w{index}" for index in range(4, self.vocabulary))]
        tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
        return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **_SPECIAL)


MARIAN, NLLB = Shape(512, 6, 58_101), Shape(1024, 12, 256_206)
