"""A `transformers` tokenizer as files and settings that the runtime can use without `transformers`."""

import re
from typing import Any

import msgspec
import tokenizers

from blockdraft.bundle.manifest import File, Languages, PieceTables, Text
from blockdraft.bundle.staging import Staging
from blockdraft.errors import CheckpointError

_NLLB_CODE = re.compile(r"[a-z]{2,3}_[A-Z][a-z]{3}")


def export_text(tokenizer: Any, prefix: str, settings: dict[str, Any], staging: Staging) -> Text:
    native = hasattr(tokenizer, "backend_tokenizer")
    before, after = _special_tokens_around(tokenizer)
    return Text(
        kind="tokenizers" if native else "sentencepiece",
        files=_write_native(tokenizer, staging) if native else _write_sentencepiece(tokenizer, staging),
        prefix=prefix,
        before=before,
        after=after,
        clean_up_spaces=_cleans_up_spaces(tokenizer),
        languages=_languages(tokenizer, settings),
    )


def _write_native(tokenizer: Any, staging: Staging) -> dict[str, File]:
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_truncation()
    backend.no_padding()
    return {"tokenizer": staging.write("tokenizer.json", backend.to_str().encode())}


def _write_sentencepiece(tokenizer: Any, staging: Staging) -> dict[str, File]:
    match type(tokenizer).__name__:
        case "MarianTokenizer":
            source, target = tokenizer.spm_source, tokenizer.spm_target
        case "M2M100Tokenizer":
            source = target = tokenizer.sp_model
        case other:
            raise CheckpointError(
                f"The tokenizer {other} is not supported. Use a checkpoint that has a tokenizer.json."
            )
    added = dict(tokenizer.added_tokens_encoder)
    pieces = tokenizer.decoder | getattr(tokenizer, "id_to_lang_token", {})
    pieces |= {index: piece for piece, index in added.items()}
    special = set(tokenizer.all_special_ids)
    printed = {index: piece for index, piece in pieces.items() if index not in special}
    tables = PieceTables(tokenizer.encoder, printed, added, tokenizer.unk_token_id)
    return {
        "source": staging.write("source.spm", source.serialized_model_proto()),
        "target": staging.write("target.spm", target.serialized_model_proto()),
        "vocabulary": staging.write("vocabulary.json", msgspec.json.encode(tables)),
    }


def _special_tokens_around(tokenizer: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Found by trial, since tokenizers differ in where they keep their template."""
    bare = tokenizer("a b", add_special_tokens=False)["input_ids"]
    full = tokenizer("a b")["input_ids"]
    start = next(index for index in range(len(full)) if full[index : index + len(bare)] == bare)
    return tuple(full[:start]), tuple(full[start + len(bare) :])


def _cleans_up_spaces(tokenizer: Any) -> bool:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    ignored = backend is not None and isinstance(backend.model, tokenizers.models.BPE)  # by `transformers`
    return bool(tokenizer.clean_up_tokenization_spaces) and not ignored


def _languages(tokenizer: Any, settings: dict[str, Any]) -> Languages | None:
    if codes := getattr(tokenizer, "supported_language_codes", None):  # Marian's, written `>>fra<<`
        return Languages({code[2:-2]: tokenizer.convert_tokens_to_ids(code) for code in codes}, "source")
    if not hasattr(tokenizer, "src_lang"):
        return None
    tokens = dict(getattr(tokenizer, "lang_code_to_id", {})) or {
        code: token for code, token in tokenizer.get_added_vocab().items() if _NLLB_CODE.fullmatch(code)
    }
    source = tokenizer.src_lang
    tokens.setdefault(source, tokenizer.convert_tokens_to_ids(source))
    codes = {token: code for code, token in tokens.items()}
    start = settings.get("decoder_start_token_id")
    # mBART-25 starts the decoder with the language. The others start with EOS and force the language next.
    if start in codes or (start is None and type(tokenizer).__name__ == "MBartTokenizer"):
        return Languages(tokens, "start_token", source, codes.get(start))
    return Languages(tokens, "forced_bos", source, codes.get(settings.get("forced_bos_token_id")))
