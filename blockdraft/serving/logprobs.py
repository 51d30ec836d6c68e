"""OpenAI's `logprobs` object of a choice."""

from typing import Any

from blockdraft.results import TokenLogprob
from blockdraft.text.tokenizer import Tokenizer


def describe(
    logprobs: list[TokenLogprob], tokenizer: Tokenizer, before: int | None = None, offset: int = 0
) -> dict[str, list[Any]]:
    """Describe tokens that follow the token `before` at this offset. Special tokens have no text."""
    described: dict[str, list[Any]] = {
        "tokens": [],
        "token_logprobs": [],
        "top_logprobs": [],
        "text_offset": [],
    }
    for token, logprob, top in logprobs:
        text, alternatives = tokenizer.piece(token, before), dict[str, float]()
        for other, value in (top | {token: logprob}).items():
            alternatives.setdefault(tokenizer.piece(other, before), value)
        for column, entry in zip(described.values(), (text, logprob, alternatives, offset), strict=True):
            column.append(entry)
        before, offset = token, offset + len(text)
    return described
