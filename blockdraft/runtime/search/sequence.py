"""One output: what a search extends, and what drafters continue."""

import copy

from blockdraft.bundle.manifest import Model
from blockdraft.options import Options
from blockdraft.results import FinishReason, TokenLogprob
from blockdraft.runtime.model.cached_model import States
from blockdraft.runtime.model.tree import BatchRow
from blockdraft.runtime.search.hypothesis import Hypothesis
from blockdraft.runtime.search.rules import RuleBook
from blockdraft.text.prompt import Prompt


class Sequence:
    """`tokens` is the decoder's start token, then the output. All but the last are in the KV cache."""

    def __init__(self, prompt: Prompt, options: Options, model: Model) -> None:
        assert prompt.rules.start_token is not None
        self.source_ids, self.options = prompt.source_ids, options
        self.rules = RuleBook(prompt.rules, prompt.source_ids, model, prompt.target_prefix, prompt.guide)
        self.tokens = [prompt.rules.start_token]
        self.drafted: list[bool] = []  # for each generated token; if not, it is the verifier's own
        self.row = BatchRow(prompt.source_ids)  # its slots in the verifier's cache
        self.encoder_states: States | None = None  # while in the batch
        self.next_candidates: list[int] = []  # the last pass's guesses at the next token
        self.drafter_error: Exception | None = None  # from the caller's own drafter, to be raised to it
        self.logprobs: list[TokenLogprob] = []  # if they are wanted
        self.finish_reason: FinishReason | None = None
        # Of a beam search: its live hypotheses, those that the last pass scored, and the result's score.
        self.beam: list[Hypothesis] = []
        self.newly_scored: list[Hypothesis] = []
        self.beam_score = 0.0

    def append(self, token: int, logprob: TokenLogprob | None, *, drafted: bool) -> None:
        """Other threads read `tokens`, and then as much of the other lists."""
        self.drafted.append(drafted)
        if logprob is not None:
            self.logprobs.append(logprob)
        self.tokens.append(token)
        self.finish_reason = self.rules.finish_reason(token, self.generated)

    def fork(self) -> "Sequence":
        """Another hypothesis for the same source, with the same tokens so far."""
        fork = copy.copy(self)
        fork.tokens, fork.drafted, fork.logprobs = list(self.tokens), list(self.drafted), list(self.logprobs)
        fork.beam, fork.newly_scored, fork.encoder_states = [], [], None
        return fork

    @property
    def generated(self) -> int:
        return len(self.tokens) - 1

    @property
    def draft_room(self) -> int:
        """The longest draft that leaves room for the verifier's own token. A prefix needs none."""
        if self.generated < len(self.rules.prefix):
            return 0
        return self.rules.max_new_tokens - self.generated - 1

    @property
    def eos_token(self) -> int | None:
        return self.tokens[-1] if self.generated and self.tokens[-1] in self.rules.eos_tokens else None

    def output_ids(self, start: int = 0) -> list[int]:
        """Without the final EOS."""
        ids = self.tokens[1 + start :]  # one read, since another thread may be adding to them
        return ids[:-1] if ids and ids[-1] in self.rules.eos_tokens else ids
