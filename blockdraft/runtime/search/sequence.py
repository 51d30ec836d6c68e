"""One input on its way through the loop."""

import time
from collections.abc import Callable

from blockdraft.bundle.manifest import Model
from blockdraft.runtime.drafting.base import Drafter
from blockdraft.runtime.model.cached_model import States
from blockdraft.runtime.options import Options
from blockdraft.runtime.results import FinishReason
from blockdraft.runtime.search.greedy import SpecVerification, Verification
from blockdraft.runtime.search.rules import RuleBook, RuleLists
from blockdraft.runtime.text.prompt import Prompt


def ignore() -> None:
    """For progress that nobody waits for."""


class Sequence:
    """`tokens` is the decoder's start token, then the output. All but the last are in the KV cache."""

    def __init__(self, prompt: Prompt, options: Options, drafters: list[Drafter], model: Model) -> None:
        assert prompt.rules.start_token is not None
        self.source_ids = prompt.source_ids
        self.encoder_states: States | None = None  # while in the batch
        self.tokens = [prompt.rules.start_token]
        self.options = options
        self.drafters = drafters
        self.verification: Verification = SpecVerification(options.beta, options.tau)
        self.rules = RuleBook(prompt.rules, prompt.source_ids)
        self.warnings = list(prompt.warnings)
        self.finish_reason: FinishReason | None = None
        self.error: str | None = None
        self.verifier_passes = 0
        self.drafted: list[bool] = []  # for each generated token, or else it is the verifier's own
        self.foreseen: list[int] = []  # the last pass's two best at the next place, or else at its own
        self.overflowed = False  # then its cache row has to be wiped
        self.drafter_fault: Exception | None = None  # from the caller's own drafter, to be raised to it
        self.on_progress: Callable[[], None] = ignore  # after each of its steps
        self.started_at = self.first_token_at = self.finished_at = 0.0
        self.eos_tokens = prompt.rules.eos_tokens
        self._wanted = prompt.rules.max_new_tokens
        self._limit = min(self._wanted, model.decoder_positions or self._wanted)
        self._vocabulary = model.target_vocabulary

    @property
    def generated(self) -> int:
        """Tokens so far, which is also the cache position that the next block starts at."""
        return len(self.tokens) - 1

    @property
    def draft_room(self) -> int:
        """The longest draft that leaves room for the verifier's own token."""
        return self._limit - self.generated - 1

    @property
    def eos_token(self) -> int | None:
        return self.tokens[-1] if self.generated and self.tokens[-1] in self.eos_tokens else None

    @property
    def output_ids(self) -> list[int]:
        ids = self.tokens[1:]  # one look, since another thread may be adding to them
        return ids[:-1] if ids and ids[-1] in self.eos_tokens else ids

    def screen(self, draft: list[int]) -> tuple[list[int], RuleLists]:
        """The start of `draft` that the rules allow, and the rule lists for it and one more position."""
        history, lists = list(self.tokens), RuleLists([], [])
        for token in [*draft, None]:
            lists.banned.append(self.rules.banned(history))
            lists.penalised.append(self.rules.penalised(history))
            if token is None or not self.allows(token, len(history) - 1, lists.banned[-1]):
                break
            history.append(token)
        return history[len(self.tokens) :], lists

    def extend(self, accepted: list[int]) -> None:
        self.verifier_passes += 1
        self.first_token_at = self.first_token_at or time.perf_counter()
        for count, token in enumerate(accepted, 1):
            self.drafted.append(count < len(accepted))
            self.tokens.append(token)
            if token in self.eos_tokens:
                return self.finish("stop" if self.rules.forced(self.generated - 1) is None else "length")
        if self.generated == self._limit:
            if self._limit < self._wanted:
                self.warnings.append(f"The output stopped at this model's last position, {self._limit}.")
            self.finish("length")
        return None

    def finish(self, reason: FinishReason, error: str | None = None) -> None:
        """The first call counts. Other threads watch `finish_reason`, so it is set last."""
        if self.finish_reason is None:
            self.error, self.finished_at = error, time.perf_counter()
            self.finish_reason = reason

    def allows(self, token: int, generated: int, banned: list[int]) -> bool:
        if (forced := self.rules.forced(generated)) is not None:
            return token == forced
        return 0 <= token < self._vocabulary and token not in banned
