"""fairseq's text: Moses word tokenisation, then subword-nmt BPE, then a dictionary."""

import copy
import html
import io
from itertools import takewhile
from typing import Self

import msgspec
from sacremoses import MosesDetokenizer, MosesTokenizer
from subword_nmt.apply_bpe import BPE

from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import WordTables
from blockdraft.text.tokenizer import Tokenizer

_UNPRINTED, _UNKNOWN, _FIRST_SYMBOL = (0, 2), 3, 4
_QUOTES = "'\"`„“”"
_JOINT = "@@ "
_CACHED_CHARACTERS = 1_000_000
_MAX_WORD = 256  # characters; BPE takes quadratic time, so a longer word is segmented in runs


class _Language:
    def __init__(self, symbols: list[str], code: str) -> None:
        self.ids = {symbol: token for token, symbol in enumerate(symbols) if token >= _FIRST_SYMBOL}
        self._moses = MosesTokenizer(code)
        # The dictionary shows how the training text was tokenised.
        self._escapes = any(symbol.startswith(("&quot;", "&apos;", "&amp;")) for symbol in symbols)
        self._splits_dashes = "@-@" in self.ids

    def words(self, text: str) -> list[str]:
        return list(
            self._moses.tokenize(text, aggressive_dash_splits=self._splits_dashes, escape=self._escapes)
        )


class WordTokenizer(Tokenizer):
    unknown = target_unknown = _UNKNOWN
    pad = 1

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        files = bundle.manifest.text.files
        tables = msgspec.json.decode(bundle.verified(files["vocabulary"]).read_bytes(), type=WordTables)
        self._source = _Language(tables.source, tables.source_language)
        self._target = _Language(tables.target, tables.target_language)
        self._symbols = tables.target
        self._detokenizer = MosesDetokenizer(tables.target_language)
        self._bpe = BPE(io.StringIO(bundle.verified(files["merges"]).read_bytes().decode()))
        self._pretokenized, self.language = False, tables.source_language
        self._seen = [0]  # characters since the cache was emptied; variants share it

    def variant(self, *, pretokenized: bool) -> Self:
        variant = copy.copy(self)
        variant._pretokenized = pretokenized
        return variant

    def encode(self, text: str) -> list[int]:
        return self._encode(text, self._source)

    def unknowns(self, text: str) -> list[str]:
        return [
            piece.removesuffix("@@")
            for piece in self._pieces(text, self._source)
            if piece not in self._source.ids
        ]

    def encode_target(self, text: str) -> list[int]:
        return self._encode(text, self._target)

    def decode_stable(self, ids: list[int]) -> str:
        # The last word may be unfinished, and how the one before it is spaced can depend on it.
        words = self._words(ids)
        pairs = zip(self._sentence(words[:-1]), self._sentence(words[:-2]), strict=False)
        return "".join(same for same, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)).strip()

    def is_context_free(self, ids: list[int]) -> bool:
        """Moses spaces a quote by whether an odd number came before it."""
        text = html.unescape(" ".join(self._words(ids)))
        if text.endswith(("@@", "@-@", *_QUOTES)):  # the next piece may join this word, which hides a quote
            return False
        quotes = [word for word in f" {text} ".replace(" @-@ ", "-").split() if not word.strip(_QUOTES)]
        return self._pretokenized or (set(quotes) <= {'"'} and len(quotes) % 2 == 0)

    def _encode(self, text: str, language: _Language) -> list[int]:
        return [language.ids.get(piece, _UNKNOWN) for piece in self._pieces(text, language)]

    def _pieces(self, text: str, language: _Language) -> list[str]:
        self._seen[0] += len(text)
        if self._seen[0] > _CACHED_CHARACTERS:  # subword-nmt would keep every word for ever
            self._bpe.cache, self._seen[0] = {}, 0
        # Text that has been through BPE already is joined first, which makes doing it again harmless.
        words = text.replace(_JOINT, "").split() if self._pretokenized else language.words(text)
        pieces: list[str] = []
        for word in words:
            for start in range(0, len(word), _MAX_WORD):
                if start:
                    pieces[-1] += _JOINT.strip()
                pieces += self._bpe.segment_tokens([word[start : start + _MAX_WORD]])
        return pieces

    def _join(self, ids: list[int]) -> str:
        return self._sentence(self._words(ids))

    def _words(self, ids: list[int]) -> list[str]:
        pieces = [
            self._symbols[token] for token in ids if token not in _UNPRINTED and token < len(self._symbols)
        ]
        return " ".join(pieces).replace(_JOINT, "").split(" ")

    def _sentence(self, words: list[str]) -> str:
        if self._pretokenized:
            return " ".join(words)
        return str(self._detokenizer.detokenize([word.removesuffix("@@") for word in words]))
