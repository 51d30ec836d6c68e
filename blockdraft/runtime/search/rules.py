"""The checkpoint's generation rules, worked out on the host for every position of a block.

A rule depends only on the tokens before a position, and a draft supplies those in advance.
"""

from collections import defaultdict
from typing import NamedTuple

from blockdraft.bundle.manifest import Rules


class RuleLists(NamedTuple):
    """Token ids for each position of one row's block."""

    banned: list[list[int]]
    penalised: list[list[int]]


class RuleBook:
    """The rules of one sequence. A `history` is the decoder's start token and all that followed it."""

    def __init__(self, rules: Rules, source_ids: list[int]) -> None:
        self._rules = rules
        # For each length of context, the tokens that may not follow each context.
        self._phrases: dict[int, dict[tuple[int, ...], list[int]]] = defaultdict(lambda: defaultdict(list))
        size = rules.no_source_ngram
        ngrams = (
            [tuple(source_ids[at : at + size]) for at in range(len(source_ids) - size + 1)] if size else []
        )
        for phrase in (*rules.banned_phrases, *ngrams):
            self._phrases[len(phrase) - 1][phrase[:-1]].append(phrase[-1])

    def forced(self, generated: int) -> int | None:
        """The only token that may follow `generated` tokens, if there is one. It overrides any ban."""
        if generated == self._rules.max_new_tokens - 1 and self._rules.forced_eos is not None:
            return self._rules.forced_eos
        return self._rules.forced_bos if generated == 0 else None

    def banned(self, history: list[int]) -> list[int]:
        rules, generated = self._rules, len(history) - 1
        banned = list(rules.suppressed)
        if generated < rules.min_new_tokens:
            banned += rules.eos_tokens
        if generated == (0 if rules.forced_bos is None else 1):
            banned += rules.suppressed_at_start
        for length, followers in self._phrases.items():
            if length <= len(history):
                banned += followers.get(tuple(history[len(history) - length :]), ())
        if rules.no_repeat_ngram > 0:
            banned += _repeats(history, rules.no_repeat_ngram)
        return banned

    def penalised(self, history: list[int]) -> list[int]:
        return [] if self._rules.repetition_penalty == 1 else list(set(history))


def _repeats(history: list[int], size: int) -> list[int]:
    """Tokens that would complete an n-gram which `history` already holds."""
    if size == 1:
        return history
    context, last = history[1 - size :], history[-1]
    return [
        history[end]
        for end in range(size - 1, len(history))
        if history[end - 1] == last and history[end - size + 1 : end] == context
    ]
