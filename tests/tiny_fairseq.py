"""Tiny random checkpoints in fairseq's format."""

import io
import json
from argparse import Namespace

import torch
import transformers as hf
from sacremoses import MosesTokenizer
from subword_nmt.apply_bpe import BPE
from subword_nmt.learn_bpe import learn_bpe

from tests.tiny import BART, CORPUS, randomise

HEADS = {f"{side}_attention_heads": BART[f"{side}_attention_heads"] for side in ("encoder", "decoder")}


def fairseq_weights(model):
    weights = {name: weight for name, weight in model.model.state_dict().items() if name != "shared.weight"}
    return weights | {"encoder.version": torch.tensor([3.0])}


def save(path, weights, settings, extra=None, **options):
    torch.save(
        {"model": weights, "args": Namespace(**HEADS | settings), "extra_state": extra}, path, **options
    )
    return path


def save_translator(folder, seed=0):
    """An English-French verifier and a `block` drafter, with a dictionary and BPE codes for `CORPUS`."""
    folder.mkdir(exist_ok=True)
    lines = [MosesTokenizer("en").tokenize(text, return_str=True) for text in CORPUS] + ["@-@"] * 9
    with (folder / "bpe.40").open("w") as codes:
        learn_bpe(lines, codes, 40)
    bpe = BPE(io.StringIO((folder / "bpe.40").read_text()))
    symbols = sorted({piece for line in lines for piece in bpe.segment(line).split()})
    for language in ("en", "fr"):
        (folder / f"dict.{language}.txt").write_text("".join(f"{symbol} 1\n" for symbol in symbols))
    model = hf.BartForConditionalGeneration(hf.BartConfig(vocab_size=len(symbols) + 4, **BART))
    randomise(model, seed)
    weights = {
        name: weight for name, weight in fairseq_weights(model).items() if "layernorm_embedding" not in name
    }
    copying = {"decoder.copy_attn.weight": torch.eye(BART["d_model"])}
    block = {"arch": "block", "activation_fn": "gelu", "block_size": 3, "src_embedding_copy": True}
    drafter = save(folder / "drafter.pt", weights | copying, block)
    for side in ("encoder", "decoder"):
        del weights[f"{side}.embed_positions.weight"]
        weights[f"{side}.embed_positions._float_tensor"] = torch.zeros(1)
    settings = {"arch": "transformer", "source_lang": "en", "target_lang": "fr", "no_scale_embedding": True}
    return save(folder / "verifier.pt", weights, settings), drafter


def save_bart(folder, model, tokenizer, fused=False):
    """A `transformers` BART as fairseq stores it: its dictionary lists GPT-2's ids, in another order."""
    bpe = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    pieces = sorted(bpe["vocab"], key=bpe["vocab"].get)[4:]
    gpt2_ids = {piece: number for number, piece in enumerate(sorted(pieces))}
    (folder / "encoder.json").write_text(json.dumps(gpt2_ids))
    (folder / "vocab.bpe").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in bpe["merges"]))
    (folder / "dict.source.txt").write_text("".join(f"{gpt2_ids[piece]} 1\n" for piece in pieces))
    weights = fairseq_weights(model)
    for name in [key for key in weights if fused and "q_proj" in key]:
        parts = [weights.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        weights[name.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    settings = {"arch": "bart_large", "activation_fn": "gelu", "no_scale_embedding": True}
    return save(folder / "model.pt", weights, settings, _use_new_zipfile_serialization=not fused)
