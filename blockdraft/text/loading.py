"""Choosing a bundle's tokenizer."""

from blockdraft.bundle.folder import Bundle
from blockdraft.extras import require_extra
from blockdraft.text.tokenizer import ByteTokenizer, NativeTokenizer, PieceTokenizer, Tokenizer


def load_tokenizer(bundle: Bundle) -> Tokenizer:
    match bundle.manifest.text.kind:
        case "tokenizers":
            return NativeTokenizer(bundle)
        case "sentencepiece":
            return PieceTokenizer(bundle)
        case "bytes":
            return ByteTokenizer(bundle)
        case "moses":
            require_extra("fairseq")
            from blockdraft.text.moses import WordTokenizer

            return WordTokenizer(bundle)
