"""An output's text, split by who chose its tokens."""

from itertools import groupby
from typing import NamedTuple

from blockdraft.runtime.results import Chunk, Result
from blockdraft.runtime.text.tokenizer import Tokenizer


class Span(NamedTuple):
    text: str
    drafted: bool  # or else the verifier's own


def spans_of(result: Result | Chunk, tokenizer: Tokenizer) -> list[Span]:
    """They join to the result's text. A character of several tokens goes with the last of them."""
    spans, count, shown = [], 0, 0
    for drafted, run in groupby(result.drafted[: len(result.token_ids)]):
        count += len(list(run))
        whole = count == len(result.token_ids)
        end = len(result.text if whole else tokenizer.decode_settled(result.token_ids[:count]))
        if text := result.text[shown:end]:
            spans.append(Span(text, drafted))
            shown += len(text)
    return spans
