"""Word times, from where the decoder looks as it writes each token."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from blockdraft.text.tokenizer import Tokenizer

_WITHOUT_SPACES = ("zh", "yue", "ja", "th", "lo", "my", "km", "bo")


class TimedWord(NamedTuple):
    text: str
    token: int  # This is the index of its first token. Its times count positions of the window.
    start: int
    end: int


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
    start = spoken = stop = 0
    while (index := stop) < len(ids):
        # A character may take a token for each of its four bytes.
        stops = range(index + 1, min(index + 4, len(ids)) + 1)
        stop = next(
            (end for end in stops if not tokenizer.decode(ids[index:end]).endswith("\ufffd")), index + 1
        )
        is_spoken = any(map(str.isalnum, tokenizer.decode(ids[index:stop])))
        is_spaced = tokenizer.piece(ids[index], None).startswith(" ")
        if spoken > start and (is_spaced or (is_spoken and language in _WITHOUT_SPACES)):
            yield tokenizer.decode(ids[start:index]), start, spoken
            start = index
        spoken = stop if is_spoken else spoken
    if word := tokenizer.decode(ids[start:]):
        yield word, start, spoken if spoken > start else len(ids)
