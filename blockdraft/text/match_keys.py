"""The table by which the copy drafter compares tokens without knowing their text."""

from blockdraft.text.tokenizer import Tokenizer


class MatchKeys(dict[int, int]):
    """Tokens that differ only in case or leading space share a key, and punctuation's keys are negative.

    It is filled as tokens are looked up, since decoding a whole vocabulary would slow every start.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__()
        self._tokenizer, self._by_text = tokenizer.variant(pretokenized=True), dict[str, int]()

    def __missing__(self, token: int) -> int:
        text = self._tokenizer.decode([token]).lower() or f"<{token}>"
        self[token] = self._by_text.setdefault(text, token if any(map(str.isalnum, text)) else ~token)
        return self[token]
