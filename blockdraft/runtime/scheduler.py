"""Which sequences share the batch. They join and leave between steps."""

import time
from collections import deque

from blockdraft.errors import summarise
from blockdraft.runtime.drafting import Planner
from blockdraft.runtime.sequence import Sequence
from blockdraft.runtime.step import step
from blockdraft.runtime.verifier import Verifier


class Scheduler:
    def __init__(self, verifier: Verifier, planner: Planner, most_rows: int | None = None) -> None:
        self._verifier, self._planner, self._most_rows = verifier, planner, most_rows
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # in the order of the verifier's rows

    def submit(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def advance(self) -> None:
        """Run one step. A sequence that was finished from outside, to cancel it, leaves first."""
        try:
            self._retire()
            self._admit()
            if self._running:
                step(self._verifier, self._planner, self._running)
            self._retire()
        except BaseException as error:  # an interrupt too: the cache may be half written
            for sequence in self._running:
                if sequence.finish_reason is None:
                    sequence.finish("error", f"Its batch was abandoned: {summarise(error)}. Send it again.")
            self._running.clear()
            self._verifier.reset()
            raise

    def _admit(self) -> None:
        live = len(self._running)
        while self._waiting and (self._waiting[0].finish_reason or self._fits(self._waiting[0])):
            if (sequence := self._waiting.popleft()).finish_reason is None:
                sequence.started_at = time.perf_counter()
                self._running.append(sequence)
        if joined := self._running[live:]:
            states = self._verifier.add([sequence.source_ids for sequence in joined])
            for sequence, own in zip(joined, states, strict=True):
                sequence.encoder_states = own

    def _fits(self, sequence: Sequence) -> bool:
        if len(self._running) == self._most_rows:
            return False
        batch = [*self._running, sequence]
        padded_tokens = len(batch) * max(len(it.source_ids) for it in batch)
        return len(batch) == 1 or all(
            len(batch) <= it.options.batch_size and padded_tokens <= it.options.batch_tokens for it in batch
        )

    def _retire(self) -> None:
        for row in reversed(range(len(self._running))):
            if (reason := self._running[row].finish_reason) is not None:
                self._verifier.remove(row, failed=reason == "error")
                self._running[row].encoder_states = None
                self._running[row] = self._running[-1]
                self._running.pop()
