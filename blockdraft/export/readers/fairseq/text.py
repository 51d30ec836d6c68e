"""A fairseq checkpoint's dictionaries and BPE codes: found beside it, checked, and put into the bundle."""

import json
import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
import tokenizers

from blockdraft.bundle.manifest import Model, Text, WordTables
from blockdraft.bundle.staging import Staging
from blockdraft.errors import CheckpointError, summarise
from blockdraft.export.readers.fairseq.model import BOS, EOS

logger = logging.getLogger(__name__)

SPECIAL = ("<s>", "<pad>", "</s>", "<unk>")
_LANGUAGE = re.compile(r"[a-z]{2}(?![a-z])")  # fairseq also takes names such as `src`
_CODES = ("bpe.*", "*.codes", "*.bpe", "bpecodes", "codes", "codes.*", "code")

Side = Literal["source", "target"]


@dataclass(frozen=True, kw_only=True)
class FairseqText:
    """What to use instead of the files beside a fairseq checkpoint and the languages that it names."""

    source_dict: Path | None = None
    target_dict: Path | None = None
    bpe_codes: Path | None = None
    source_lang: str | None = None
    target_lang: str | None = None

    def language(self, side: Side, settings: dict[str, Any]) -> str | None:
        language = getattr(self, f"{side}_lang") or settings.get(f"{side}_lang")
        return language if isinstance(language, str) else None

    def dictionary(self, side: Side, checkpoint: Path, settings: dict[str, Any]) -> Path | None:
        if given := (side == "target" and self.target_dict) or self.source_dict:
            return given
        for name in (self.language(side, settings), side, {"source": "src", "target": "tgt"}[side]):
            if (path := checkpoint.parent / f"dict.{name}.txt").is_file():
                return path
        return _only(checkpoint.parent.glob("dict*.txt"))


def export_fairseq_text(
    checkpoint: Path,
    settings: dict[str, Any],
    given: FairseqText,
    model: Model,
    prefix: str,
    staging: Staging,
) -> Text:
    source = _symbols(
        "source", checkpoint, given.dictionary("source", checkpoint, settings), model.source_vocabulary
    )
    target = _symbols(
        "target", checkpoint, given.dictionary("target", checkpoint, settings), model.target_vocabulary
    )
    codes = given.bpe_codes or _only(path for pattern in _CODES for path in checkpoint.parent.glob(pattern))
    if codes is None:
        raise CheckpointError(
            f"There is no single file of BPE codes beside {checkpoint}. Name it with --bpe-codes."
        )
    header, merges = _read_codes(codes)
    before = (BOS,) if str(settings.get("arch")).startswith("bart") else ()
    if before or settings.get("bpe") == "gpt2":
        tokenizer = _gpt2_tokenizer(source, merges, codes.with_name("encoder.json"))
        files = {"tokenizer": staging.write("tokenizer.json", tokenizer.encode())}
        return Text(kind="tokenizers", files=files, prefix=prefix, before=before, after=(EOS,))
    languages = [_LANGUAGE.match(given.language(side, settings) or "") for side in ("source", "target")]
    if not all(languages):
        logger.warning(
            "Splitting and joining words as in English; --source-lang and --target-lang change that."
        )
    tables = WordTables(source, target, *(match[0] if match else "en" for match in languages))
    files = {
        "vocabulary": staging.write("vocabulary.json", msgspec.json.encode(tables)),
        "merges": staging.write("merges.txt", "\n".join([header, *map(" ".join, merges)]).encode()),
    }
    return Text(kind="moses", files=files, prefix=prefix, after=(EOS,))


def read_dictionary(path: Path) -> list[str]:
    symbols = list(SPECIAL)
    for number, line in enumerate(_read_lines(path), 1):
        symbol, _, count = line.removesuffix(" #fairseq:overwrite").rstrip(" ").rpartition(" ")
        if not symbol or not count.lstrip("-").isdigit():
            raise CheckpointError(
                f"Line {number} of {path} is not `symbol count`. Give a fairseq dictionary."
            )
        symbols.append(symbol)
    return symbols


def _symbols(side: Side, checkpoint: Path, path: Path | None, size: int) -> list[str]:
    if path is None:
        raise CheckpointError(
            f"There is no single {side} dictionary beside {checkpoint}. Name it with --{side}-dict."
        )
    symbols = read_dictionary(path)
    if len(symbols) not in (size, size - 1):  # BART's mask is in no dictionary
        raise CheckpointError(
            f"{path} gives {len(symbols):,} tokens and {checkpoint} has {size:,}. "
            f"Name the checkpoint's own dictionary with --{side}-dict."
        )
    return symbols


def _read_codes(path: Path) -> tuple[str, list[tuple[str, str]]]:
    """Return subword-nmt's version header and the merges. fastBPE's codes are version 0.2 with counts."""
    header, merges = "#version: 0.1", []
    for number, line in enumerate(_read_lines(path), 1):
        fields = line.strip(" ").split(" ")
        if number == 1 and line.startswith(("#version: 0.1", "#version: 0.2")):
            header = line[: len(header)]
        elif len(fields) == 2 or (len(fields) == 3 and fields[2].isdigit()):
            header = header if len(fields) == 2 else "#version: 0.2"
            merges.append((fields[0], fields[1]))
        else:
            raise CheckpointError(
                f"Line {number} of {path} is not a BPE merge. Name the codes with --bpe-codes."
            )
    if not merges:
        raise CheckpointError(f"{path} holds no BPE merges. Name the codes with --bpe-codes.")
    return header, merges


def _gpt2_tokenizer(symbols: list[str], merges: list[tuple[str, str]], encoder: Path) -> str:
    """The dictionary's symbols are GPT-2's ids as text, and `encoder` gives each one's piece."""
    try:
        pieces = {str(number): piece for piece, number in json.loads(encoder.read_bytes()).items()}
    except (OSError, ValueError, AttributeError) as error:
        raise CheckpointError(
            f"Cannot read {encoder}: {summarise(error)}. Put GPT-2's encoder.json beside its vocab.bpe."
        ) from error
    vocabulary = {pieces.get(symbol, symbol): token for token, symbol in enumerate(symbols)}
    merges = [pair for pair in merges if all(piece in vocabulary for piece in (*pair, "".join(pair)))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, unk_token=SPECIAL[-1]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL))
    return str(tokenizer.to_str())


def _read_lines(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig").rstrip("\n")
    except (OSError, ValueError) as error:
        raise CheckpointError(f"Cannot read {path}: {summarise(error)}. Give a UTF-8 text file.") from error
    return text.split("\n") if text else []  # `splitlines` would also split at symbols such as U+2028


def _only(paths: Iterable[Path]) -> Path | None:
    """Return one of the files, provided that they are all the same."""
    by_content = {path.read_bytes(): path for path in sorted(paths) if path.is_file()}
    return next(iter(by_content.values())) if len(by_content) == 1 else None
