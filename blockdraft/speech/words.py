"""Word times, from where the decoder looks as it writes each token."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from blockdraft.text.tokenizer import Tokenizer

_WITHOUT_SPACES = ("zh", "yue", "ja", "th", "lo", "my", "km", "bo")


def token_starts(attention: NDArray[np.float32]) -> list[int]:
    """Give each position to one token, in order, so as to gain most attention. Return each token's first.

    `attention` is [tokens, positions].
    """
    shares = attention / (np.linalg.norm(attention, axis=0) + 1e-9)
    # Each row holds the best total of the tokens so far if the next starts at a position, less its own sum.
    sums = np.pad(shares.cumsum(1, dtype=float), ((0, 0), (1, 0)))
    best, choices = sums[0], []
    for own in sums[1:]:
        choices.append(best - own)
        best = own + np.maximum.accumulate(choices[-1])
    starts = [attention.shape[1]]
    for totals in reversed(choices):
        starts.append(int(np.argmax(totals[: starts[-1] + 1])))
    return [0, *starts[:0:-1]]


def split_words(ids: list[int], tokenizer: Tokenizer, language: str | None) -> Iterator[tuple[str, int, int]]:
    """Yield each word with its punctuation, the index of its first token, and that after its last letter."""
    start = spoken = 0
    for index, token in enumerate(ids):
        piece = tokenizer.piece(token, None)
        is_spoken = any(character.isalnum() or character == "\ufffd" for character in piece)
        if spoken > start and (piece.startswith(" ") or (is_spoken and language in _WITHOUT_SPACES)):
            word = tokenizer.decode(ids[start:index])
            if piece.startswith(" ") or not word.endswith("\ufffd"):  # A character may take several tokens.
                yield word, start, spoken
                start = index
        spoken = index + 1 if is_spoken else spoken
    if word := tokenizer.decode(ids[start:]):
        yield word, start, spoken if spoken > start else len(ids)
