"""A request is one source on its way through the queue and the batch. A call is one caller's requests."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from blockdraft.results import FinishReason
from blockdraft.runtime.drafting.base import Proposer
from blockdraft.runtime.search.base import Search
from blockdraft.runtime.search.sequence import Sequence


@dataclass(eq=False)
class Call:
    """Requests that were submitted together. The scheduler shares the batch between calls."""

    on_progress: Callable[["Request"], None]  # This must be quick, since the loop calls it.
    streamed: bool = False  # Its requests are then decoded in order, and report every step.
    length_class: int | None = None  # The scheduler sets this, from the longest source.
    served_at: int = 0  # This is the last pass in which it had a row, or the one at which it arrived.


class Request:
    """Its search owns the hypotheses, and its row their slots in the cache."""

    call: Call

    def __init__(self, new_search: Callable[[], Search], drafters: list[Proposer]) -> None:
        self._new_search, self.drafters = new_search, drafters
        self.restart()
        self.options, self.source = self.sequence.options, self.row.source
        self.runs_alone = False  # It is set once the request is suspected of having failed a pass.
        self.finish_reason: FinishReason | None = None
        self.error: str | None = None
        self.exception: BaseException | None = None  # This is raised to the caller in place of a result.
        self.verifier_passes = 0
        self.started_at = self.first_token_at = self.finished_at = 0.0

    def restart(self) -> None:
        """Decoding is deterministic, so a stream goes on once the output has caught up with it."""
        self.search = self._new_search()
        self.sequence, self.row = self.search.sequence, self.search.sequence.row

    def hypothesis(self, rank: int) -> Sequence:
        """Until the search is over, all ranks share one. So do the last, if rules allow too few outputs."""
        hypotheses = self.search.hypotheses
        return hypotheses[min(rank, len(hypotheses) - 1)]

    def record_pass(self) -> None:
        self.verifier_passes += 1
        self.first_token_at = self.first_token_at or time.perf_counter()
        if self.row.overflowed:
            self.fail("The model's scores are not finite. Run `blockdraft check` on it.")
        elif self.sequence.drafter_error is not None:
            self.fail("Its drafter failed.", self.sequence.drafter_error)
        elif self.row.length > self.row.max_length and not self.sequence.finish_reason:
            self.fail("Its beams outgrew the cache. Run `blockdraft build` with more --max-beams.")
        elif self.sequence.finish_reason:
            self._finish(self.sequence.finish_reason)
        elif self.call.streamed:
            self.call.on_progress(self)

    def fail(self, error: str, exception: BaseException | None = None) -> None:
        if self.finish_reason is None:
            self.error, self.exception = error, exception
            self._finish("error")

    def cancel(self) -> None:
        """Any thread may call this. The request gives up its row before the next pass."""
        if self.finish_reason is None:
            self.error, self.finish_reason = "Cancelled.", "error"

    def _finish(self, reason: FinishReason) -> None:
        """Other threads watch `finish_reason`, so it is set last."""
        self.finished_at = time.perf_counter()
        self.finish_reason = reason
        self.call.on_progress(self)
