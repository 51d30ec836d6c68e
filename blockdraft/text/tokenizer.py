"""Text to ids and back, as the checkpoint's own tokenizer does it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import msgspec

from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import PieceTables

# With `clean_up_tokenization_spaces`, the spaces in these go, in this order.
_CLEAN_UPS = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_UNFINISHED_CLEAN_UP = re.compile(r" [ 'nvr]{0,16}\Z")
_FIRST_BYTE = 3  # its id in ByT5, after padding, EOS and <unk>

LONG_TEXT = 4000  # characters that take milliseconds to tokenise

# In a source these are text, as HTML's <s> is. Other special tokens, such as T5's sentinels, stay tokens.
STRUCTURAL = re.compile("<s>|</s>|<pad>|<unk>")


class Tokenizer(ABC):
    unknown: int | None = None  # This id stands for whatever the source vocabulary lacks.
    target_unknown: int | None = None
    pad: int | None = None
    language: str | None = None  # This is the sources' language, if the tokenizer depends on it.
    added_tokens: frozenset[str] = frozenset()

    def __init__(self, bundle: Bundle) -> None:
        self._clean_up_spaces = bundle.manifest.text.clean_up_spaces

    def variant(self, *, pretokenized: bool) -> Self:
        """Return the tokenizer for text that is split into words already. Only fairseq's differs."""
        return self

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Return ids without the special tokens that surround a source."""

    @abstractmethod
    def unknowns(self, text: str) -> list[str]:
        """Return the characters, or for fairseq the pieces, that `encode` loses."""

    def encode_target(self, text: str) -> list[int]:
        """Encode text in the model's output language."""
        return self.encode(text)

    @abstractmethod
    def _join(self, ids: list[int]) -> str:
        """Return the text without special tokens."""

    def decode(self, ids: list[int], letters: Sequence[str] = ()) -> str:
        """The first unknown tokens are written as `letters`, and any others as nothing."""
        text = self._join(ids)
        gaps = (at for at, token in enumerate(ids) if token == self.target_unknown) if letters else ()
        for at, letter in reversed(list(zip(gaps, letters, strict=False))):
            offset = len(self._join(ids[:at]))
            text = text[:offset] + letter + text[offset:]
        return self._cleaned(text).strip()

    def piece(self, token: int, before: int | None) -> str:
        """Return one token's text, with the space that parts it from the token before."""
        context = [] if before is None else [before]
        return self._join([*context, token])[len(self._join(context)) :]

    def decode_stable(self, ids: list[int]) -> str:
        """Return the start of `decode(ids)` that no further token can change."""
        text = self._join(ids).rstrip("\ufffd")  # some bytes of a character are still to come
        if self._clean_up_spaces:
            text = _UNFINISHED_CLEAN_UP.sub("", text)
        return self._cleaned(text).strip()

    def is_context_free(self, ids: list[int]) -> bool:
        """Return whether these ids have no effect on the text of ids that come many tokens later."""
        return True

    def _cleaned(self, text: str) -> str:
        for spaced in _CLEAN_UPS if self._clean_up_spaces else ():
            text = text.replace(spaced, spaced.strip())
        return text


class NativeTokenizer(Tokenizer):
    """A `tokenizer.json`: T5, BART, mBART, NLLB and Pegasus."""

    def __init__(self, bundle: Bundle) -> None:
        import tokenizers

        super().__init__(bundle)
        path = bundle.verified(bundle.manifest.text.files["tokenizer"])
        self._backend = tokenizers.Tokenizer.from_file(str(path))
        self.unknown = self.target_unknown = self._first_id("<unk>", "[UNK]")
        self.pad = self._first_id("<pad>", "[PAD]")
        self.added_tokens = frozenset(
            each.content for each in self._backend.get_added_tokens_decoder().values()
        )

    def encode(self, text: str) -> list[int]:
        return list(self._encoding(text).ids)

    def unknowns(self, text: str) -> list[str]:
        encoding = self._encoding(text)
        spans = [
            span for token, span in zip(encoding.ids, encoding.offsets, strict=True) if token == self.unknown
        ]
        return [character for start, end in spans for character in text[start:end].strip()]

    def _encoding(self, text: str) -> Any:
        backend = self._literal if STRUCTURAL.search(text) else self._backend
        if len(text) > LONG_TEXT:  # only this call releases the GIL, but it goes through a pool of threads
            return backend.encode_batch([text], add_special_tokens=False)[0]
        return backend.encode(text, add_special_tokens=False)

    def _first_id(self, *names: str) -> int | None:
        return next((token for token in map(self._backend.token_to_id, names) if token is not None), None)

    @cached_property
    def _literal(self) -> Any:
        """Rename the structural tokens. They are Unigram pieces too, so no setting would turn them off."""
        renamed = re.sub(f'"({STRUCTURAL.pattern})"', r'"\\u0000 \1"', self._backend.to_str())
        return self._backend.from_str(renamed)

    def _join(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=True))


class TableTokenizer(Tokenizer):
    """Added tokens are matched whole, and a subclass encodes the text between them."""

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        path = bundle.verified(bundle.manifest.text.files["vocabulary"])
        self._tables = msgspec.json.decode(path.read_bytes(), type=PieceTables)
        self.unknown = self.target_unknown = self._tables.unknown
        self.pad = self._tables.added.get("<pad>", self._tables.source.get("<pad>"))
        self._added = {
            text: token for text, token in self._tables.added.items() if not STRUCTURAL.fullmatch(text)
        }
        self.added_tokens = frozenset(self._added)
        longest_first = sorted(self._added, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def encode(self, text: str) -> list[int]:
        ids = []
        for part in self._splitter.split(text):
            ids += [self._added[part]] if part in self._added else self._encode_plain(part)
        return ids

    @abstractmethod
    def _encode_plain(self, text: str) -> list[int]: ...


class ByteTokenizer(TableTokenizer):
    """ByT5's tokenizer, which has a token for each byte."""

    def unknowns(self, text: str) -> list[str]:
        return []

    def _encode_plain(self, text: str) -> list[int]:
        return [byte + _FIRST_BYTE for byte in text.encode()]

    def _join(self, ids: list[int]) -> str:
        pieces = (
            bytes([token - _FIRST_BYTE])
            if 0 <= token - _FIRST_BYTE < 256
            else self._tables.target.get(token, "").encode()
            for token in ids
        )
        return b"".join(pieces).decode(errors="ignore")


class PieceTokenizer(TableTokenizer):
    """SentencePiece with a separate vocabulary: Marian and M2M100."""

    def __init__(self, bundle: Bundle) -> None:
        from sentencepiece import SentencePieceProcessor

        super().__init__(bundle)
        self._source, self._target = (
            SentencePieceProcessor(model_proto=bundle.verified(bundle.manifest.text.files[name]).read_bytes())
            for name in ("source", "target")
        )
        self._target_ids = {piece: token for token, piece in self._tables.target.items()}

    def _encode_plain(self, text: str) -> list[int]:
        tables = self._tables
        return [tables.source.get(piece, tables.unknown) for piece in self._source.encode(text, out_type=str)]

    def unknowns(self, text: str) -> list[str]:
        pieces = self._source.encode(self._splitter.sub(" ", text), out_type=str)
        return [
            char for piece in pieces if piece not in self._tables.source for char in piece.strip("\u2581")
        ]

    def encode_target(self, text: str) -> list[int]:
        pieces = self._target.encode(text, out_type=str)
        return [self._target_ids.get(piece, self._tables.unknown) for piece in pieces]

    def _join(self, ids: list[int]) -> str:
        pieces = [self._tables.target[token] for token in ids if token in self._tables.target]
        # A piece that the model does not know, as on Marian's source side, comes back with its marker.
        return str(self._target.decode_pieces(pieces)).replace("\u2581", " ")
