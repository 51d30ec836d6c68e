"""One output: what a search extends, and what drafters continue."""

from itertools import compress, count
from operator import ne

import numpy as np
from numpy.typing import NDArray

from blockdraft.engines.rows import Row, Source
from blockdraft.options import DecodingOptions
from blockdraft.results import FinishReason, TokenLogprob
from blockdraft.runtime.search.rules import RuleBook


class Sequence:
    """`tokens` is the decoder's start token, then the output. All but the last are in the KV cache."""

    def __init__(
        self, source: Source, rules: RuleBook, options: DecodingOptions, *, aligned: bool = False
    ) -> None:
        self.source_ids, self.rules, self.options = source.ids, rules, options
        self.row, self.tokens = Row(source), [rules.start_token]
        self.drafted: list[bool] = []  # Each generated token was drafted, or else is the verifier's own.
        self.logprobs: list[TokenLogprob] = []  # This stays empty unless they are wanted.
        # If it is `aligned`, a greedy search notes where the decoder looked as it chose each token, [source].
        self.alignment: list[NDArray[np.float32]] | None = [] if aligned else None
        self.finish_reason: FinishReason | None = None
        self.beam_score = 0.0
        self.next_candidates: list[int] = []  # These are the last pass's guesses at the next token.
        self.drafter_error: BaseException | None = None  # The caller's own drafter raised this.

    def append(self, token: int, logprob: TokenLogprob | None, *, drafted: bool) -> None:
        """Other threads read `tokens` and then as much of the other lists, so `tokens` grows last."""
        self.drafted.append(drafted)
        if logprob is not None:
            self.logprobs.append(logprob)
        self.tokens.append(token)
        self.finish_reason = self.rules.finish_reason(token, self.generated)

    def fork(self) -> "Sequence":
        """Return another hypothesis for the same source, with the same tokens so far."""
        fork = object.__new__(Sequence)  # This is several times quicker than `copy.copy`.
        vars(fork).update(vars(self))
        fork.tokens, fork.drafted, fork.logprobs = list(self.tokens), list(self.drafted), list(self.logprobs)
        return fork

    @property
    def generated(self) -> int:
        return len(self.tokens) - 1

    @property
    def draft_room(self) -> int:
        """Return the longest draft that leaves room for the verifier's own token. A prefix needs no draft."""
        if self.generated < len(self.rules.prefix):
            return 0
        return self.rules.max_new_tokens - self.generated - 1

    @property
    def eos_token(self) -> int | None:
        return self.tokens[-1] if self.generated and self.tokens[-1] in self.rules.eos_tokens else None

    def output_ids(self, start: int = 0) -> list[int]:
        """Return the output from `start` on, without the final EOS."""
        ids = self.tokens[1 + start :]  # They are read once, since another thread may be adding to them.
        return ids[:-1] if ids and ids[-1] in self.rules.eos_tokens else ids


def shared_length(first: list[int], second: list[int]) -> int:
    """Return the length of the common prefix."""
    differences = compress(count(), map(ne, first, second))
    return next(differences, min(len(first), len(second)))
