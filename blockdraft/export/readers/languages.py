"""A checkpoint's language codes, from its tokenizer and its generation settings."""

import re
from typing import Any

from blockdraft.bundle.manifest import NO_LANGUAGE, Languages, bare_code
from blockdraft.errors import CheckpointError

_ROLES = ("bos", "eos", "pad", "unk", "mask", "sep", "cls")
_SENTINEL = re.compile(r"<(extra_id_|unk_|mask_)\d+>|madeupword\d+")
_CODE_LIKE = re.compile(r".{1,3}|.*[_<>\[-].*")
_MAX_PLAIN_CODES = 50  # more added words than this are vocabulary


def read_languages(tokenizer: Any, settings: dict[str, Any], vocabulary: int) -> Languages | None:
    """Read the codes. If the model lacks the tokenizer's `src_lang`, set that to a code that it has."""
    is_marian, has_sources = type(tokenizer).__name__ == "MarianTokenizer", hasattr(tokenizer, "src_lang")
    pieces = {piece: token for piece, token in tokenizer.get_vocab().items() if token < vocabulary}
    tags = {piece: token for piece, token in pieces.items() if bare_code(piece) != piece}
    added = _added(tokenizer, pieces) if is_marian or has_sources else {}
    forced, start = settings.get("forced_bos_token_id"), settings.get("decoder_start_token_id")
    if not has_sources:
        codes = {bare_code(piece): token for piece, token in (tags | added).items()}
        if forced in added.values() and not tags.keys() - added.keys():
            return Languages(codes, "forced_bos", None, _code(codes, forced))
        spellings = {bare_code(piece): piece for piece in tags | added}
        default = None if len(tags) > 1 or tags.keys() - added.keys() else NO_LANGUAGE
        return Languages(codes, "source", None, default, spellings) if codes else None

    listed = getattr(tokenizer, "lang_code_to_id", {})
    codes = {
        code: token
        for code, token in listed.items()
        if token < vocabulary and token != tokenizer.unk_token_id
    }
    named = {piece: token for piece, token in pieces.items() if token in (forced, start)}
    for piece, token in (_without_roles(tokenizer, named) | added).items():  # M2M100 may give an id twice
        codes.setdefault(bare_code(piece) if type(tokenizer).__name__ == "M2M100Tokenizer" else piece, token)
    source = _source(tokenizer, codes, vocabulary)
    only = next(iter(codes)) if len(codes) == 1 else None
    # mBART-25 starts the decoder with the language. The others start with EOS and force the language next.
    if start in codes.values() or (start is None and type(tokenizer).__name__ == "MBartTokenizer"):
        return Languages(codes, "start_token", source, _code(codes, start) or only)
    return Languages(codes, "forced_bos", source, _code(codes, forced) or (only and NO_LANGUAGE))


def _added(tokenizer: Any, pieces: dict[str, int]) -> dict[str, int]:
    added = _without_roles(
        tokenizer, {piece: pieces[piece] for piece in tokenizer.get_added_vocab() if piece in pieces}
    )
    special = set(tokenizer.all_special_tokens)
    are_few = len(added.keys() - special) <= _MAX_PLAIN_CODES
    return {
        piece: token
        for piece, token in added.items()
        if are_few or piece in special or _CODE_LIKE.fullmatch(piece)
    }


def _without_roles(tokenizer: Any, pieces: dict[str, int]) -> dict[str, int]:
    roles = {getattr(tokenizer, f"{role}_token") for role in _ROLES}
    return {
        piece: token
        for piece, token in pieces.items()
        if piece not in roles and not _SENTINEL.fullmatch(piece)
    }


def _source(tokenizer: Any, codes: dict[str, int], vocabulary: int) -> str:
    """Return the code whose token the tokenizer puts beside a source."""
    around = tokenizer("")["input_ids"]
    if code := next((code for code, token in codes.items() if token in around), None):
        return code
    if max(around) < vocabulary:  # as `<unk>`, which is then what the model was trained with
        codes[tokenizer.src_lang] = tokenizer.unk_token_id
    elif codes:
        tokenizer.src_lang = next(iter(codes))
    else:
        raise CheckpointError(
            f"The model has no embedding for {tokenizer.src_lang} or any other language of its tokenizer. "
            "Save it with the tokenizer that it was trained with."
        )
    return str(tokenizer.src_lang)


def _code(codes: dict[str, int], token: int | None) -> str | None:
    return next((code for code, own in codes.items() if own == token), None)
