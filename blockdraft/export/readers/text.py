"""A `transformers` tokenizer as files and settings that the runtime can use without `transformers`."""

from typing import Any, Literal

import msgspec
import tokenizers

from blockdraft.bundle.manifest import File, PieceTables, Text
from blockdraft.bundle.staging import Staging
from blockdraft.errors import CheckpointError
from blockdraft.export.readers.languages import read_languages


def export_text(
    tokenizer: Any, prefix: str, settings: dict[str, Any], vocabulary: int, staging: Staging
) -> Text:
    is_speech = type(tokenizer).__name__ == "WhisperTokenizer"  # Its source is not text.
    languages = None if is_speech else read_languages(tokenizer, settings, vocabulary)
    before, after = ((), ()) if is_speech else _special_tokens_around(tokenizer)
    kind: Literal["tokenizers", "sentencepiece", "bytes"]
    if hasattr(tokenizer, "backend_tokenizer"):
        kind, files = "tokenizers", _write_native(tokenizer, staging)
    elif type(tokenizer).__name__ == "ByT5Tokenizer":
        kind, files = "bytes", _write_tables(tokenizer, {}, {}, staging)
    else:
        kind, files = "sentencepiece", _write_sentencepiece(tokenizer, staging)
    return Text(
        kind=kind,
        files=files,
        prefix=prefix,
        before=before,
        after=after,
        clean_up_spaces=_cleans_up_spaces(tokenizer),
        languages=languages,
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
                f"The tokenizer {other} is not supported. If the `tokenizers` library has its like, "
                "save that beside the model. Of the others, only Marian's, M2M100's and ByT5's can be read."
            )
    pieces = tokenizer.decoder | getattr(tokenizer, "id_to_lang_token", {})
    return {
        "source": staging.write("source.spm", source.serialized_model_proto()),
        "target": staging.write("target.spm", target.serialized_model_proto()),
    } | _write_tables(tokenizer, tokenizer.encoder, pieces, staging)


def _write_tables(
    tokenizer: Any, source: dict[str, int], target: dict[int, str], staging: Staging
) -> dict[str, File]:
    added, special = dict(tokenizer.added_tokens_encoder), set(tokenizer.all_special_ids)
    target = target | {index: piece for piece, index in added.items()}
    printed = {index: piece for index, piece in target.items() if index not in special}
    tables = PieceTables(source, printed, added, tokenizer.unk_token_id)
    return {"vocabulary": staging.write("vocabulary.json", msgspec.json.encode(tables))}


def _special_tokens_around(tokenizer: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the tokens before and after a source. Tokenizers keep their templates in different places."""
    bare = tokenizer("a b", add_special_tokens=False)["input_ids"]
    full = tokenizer("a b")["input_ids"]
    start = next(index for index in range(len(full)) if full[index : index + len(bare)] == bare)
    return tuple(full[:start]), tuple(full[start + len(bare) :])


def _cleans_up_spaces(tokenizer: Any) -> bool:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    ignored = backend is not None and isinstance(backend.model, tokenizers.models.BPE)  # by `transformers`
    return bool(tokenizer.clean_up_tokenization_spaces) and not ignored
