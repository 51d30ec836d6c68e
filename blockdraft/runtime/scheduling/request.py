"""One source on its way from the queue, through the batch, to its end."""

import time
from collections.abc import Callable
from typing import NamedTuple

from blockdraft.results import FinishReason
from blockdraft.runtime.drafting.base import Proposer
from blockdraft.runtime.search.base import Search
from blockdraft.runtime.search.sequence import Sequence
from blockdraft.text.prompt import Prompt
from blockdraft.text.stand_ins import Masked
from blockdraft.text.tokenizer import Tokenizer


def ignore() -> None:
    """For progress that nobody waits for."""


class Attempt(NamedTuple):
    prompt: Prompt
    new_search: Callable[[], Search]


class Request:
    """Its search owns the hypotheses, and its row their slots in the cache."""

    def __init__(self, attempts: list[Attempt], drafters: list[Proposer], tokenizer: Tokenizer) -> None:
        """Each attempt after the first is made only if the one before it has lost a protected span."""
        self._attempts, self.drafters, self._tokenizer = attempts, drafters, tokenizer
        self._tried: list[tuple[int, Prompt, Search]] = []  # with the faults of each
        self.restart()
        self.options, self.warnings = self.sequence.options, list(self.prompt.warnings)
        self.runs_alone = False  # once it is suspected of having failed its batch
        self.finish_reason: FinishReason | None = None
        self.error: str | None = None
        self.verifier_passes = 0
        self.on_progress: Callable[[], None] = ignore  # after each of its steps
        self.started_at = self.first_token_at = self.finished_at = 0.0

    @property
    def source_length(self) -> int:
        return len(self.row.source_ids)

    @property
    def attempts_made(self) -> int:
        return max(len(self._tried), 1)

    def restart(self) -> None:
        """Decoding is deterministic, so a stream goes on once the output has caught up with it."""
        self.prompt, new_search = self._attempts[len(self._tried)]
        self.search, self.wants_retry = new_search(), False
        self.sequence, self.row = self.search.sequence, self.search.sequence.row

    def hypothesis(self, rank: int) -> Sequence:
        """Until the search is over, all ranks share one. So do the last, if rules allow too few outputs."""
        hypotheses = self.search.hypotheses
        return hypotheses[min(rank, len(hypotheses) - 1)]

    def record_pass(self) -> None:
        if self.row.overflowed:
            return self.finish("error", "The model's scores are not finite. Run `blockdraft check` on it.")
        if self.sequence.drafter_error is not None:
            return self.finish("error", "Its drafter failed.")
        if self.row.is_full:
            return self.finish(
                "error", "Its beams outgrew the cache. Run `blockdraft build` with more --max-beams."
            )
        self.verifier_passes += 1
        self.first_token_at = self.first_token_at or time.perf_counter()
        if self.sequence.finish_reason and self.prompt.masked:
            self._judge(self.prompt.masked)
        if (reason := self.sequence.finish_reason) and not self.wants_retry:
            if (best := self.hypothesis(0)).eos_token is None and best.rules.is_cut_short:
                self.warnings.append(f"The output stopped at this model's last position, {best.generated}.")
            self.finish(reason)
        return None

    def _judge(self, masked: Masked) -> None:
        faults = masked.faults(self._tokenizer.decode(self.hypothesis(0).tokens[1:]))
        self._tried.append((faults, self.prompt, self.search))
        self.wants_retry = bool(faults) and len(self._tried) < len(self._attempts)
        if not self.wants_retry:
            _, self.prompt, self.search = min(self._tried, key=lambda tried: tried[0])

    def finish(self, reason: FinishReason, error: str | None = None) -> None:
        """The first call counts. Other threads watch `finish_reason`, so it is set last."""
        if self.finish_reason is None:
            self.error, self.finished_at = error, time.perf_counter()
            self.finish_reason = reason
