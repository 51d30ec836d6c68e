"""Which sequences share the batch. They join and leave between steps, from any thread."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from blockdraft.errors import BlockdraftError, summarise
from blockdraft.runtime.drafting.planner import Planner
from blockdraft.runtime.model.verifier import Verifier
from blockdraft.runtime.search.sequence import Sequence
from blockdraft.runtime.step import step

logger = logging.getLogger(__name__)

_LINGER_SECONDS = 1  # of the background thread, so that each request need not start one


class Scheduler:
    """Whoever waits for a result takes a turn at stepping the whole batch. Async callers share one thread."""

    def __init__(self, verifier: Verifier, planner: Planner, most_rows: int | None = None) -> None:
        self._verifier, self._planner, self._most_rows = verifier, planner, most_rows
        self._running: list[Sequence] = []  # in the order of the verifier's rows; the stepping thread's alone
        self._state = threading.Condition()  # guards the four below
        self._waiting = deque[deque[Sequence]]()  # a lane for each request; they take free rows in turn
        self._stepping = self._closed = self._driven = False
        self.failure: Exception | None = None  # the last that ended a step
        self.on_step: Callable[[int], None] = lambda rows: None

    def submit(self, sequences: list[Sequence], *, in_background: bool = False) -> None:
        with self._state:
            self._require_open()
            if not sequences:
                return
            # Longest first: neighbours need little padding, and the cache never has to widen.
            self._waiting.append(deque(sorted(sequences, key=lambda it: -len(it.source_ids))))
            if in_background and not self._driven:
                self._driven = True
                threading.Thread(target=self._drive, name="blockdraft").start()
            self._state.notify_all()

    def advance(self) -> None:
        """Run one step, or wait for the one that another thread is running."""
        with self._state:
            self._require_open()
            if self._stepping:
                self._state.wait()
                return
            self._stepping = True
        try:
            self._step()
        finally:
            with self._state:
                self._stepping = False
                self._state.notify_all()

    def close(self) -> None:
        with self._state:
            if self._closed:
                return
            self._closed = True
            self._state.notify_all()
            self._state.wait_for(lambda: not self._stepping)
            _fail(
                [*self._running, *(it for lane in self._waiting for it in lane)], "The Generator was closed."
            )
            self._running.clear()
            self._waiting.clear()
            del self._verifier, self._planner

    def _require_open(self) -> None:
        if self._closed:
            raise BlockdraftError("This Generator is closed. Load a new one.")

    def _drive(self) -> None:
        while True:
            with self._state:
                busy = self._state.wait_for(
                    lambda: self._waiting or self._running or self._closed, _LINGER_SECONDS
                )
                if self._closed or not busy:
                    self._driven = False
                    return
            try:
                self.advance()
            except Exception as error:  # its batch has been told
                if not self._closed:
                    logger.error("Decoding failed: %s", summarise(error))

    def _step(self) -> None:
        """A sequence that was finished from outside, to cancel it, leaves first."""
        try:
            self._retire()
            self._admit()
            if self._running:
                self.on_step(len(self._running))
                step(self._verifier, self._planner, self._running)
            for sequence in self._running:
                sequence.on_progress()
            self._retire()
        except BaseException as error:  # an interrupt too: the cache may be half written
            if isinstance(error, Exception):
                self.failure = error
            _fail(self._running, f"Its batch was abandoned: {summarise(error)}. Send it again.")
            self._running.clear()
            self._verifier.reset()
            raise

    def _admit(self) -> None:
        live = len(self._running)
        with self._state:
            while self._waiting and ((lane := self._waiting[0])[0].finish_reason or self._fits(lane[0])):
                if (sequence := lane.popleft()).finish_reason is None:
                    sequence.started_at = time.perf_counter()
                    self._running.append(sequence)
                if lane:
                    self._waiting.rotate(-1)
                else:
                    self._waiting.popleft()
        if joined := sorted(self._running[live:], key=lambda it: -len(it.source_ids)):
            self._running[live:] = joined  # neighbours of like length are encoded together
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
            if (sequence := self._running[row]).finish_reason is not None:
                self._verifier.remove(row, failed=sequence.overflowed)
                sequence.encoder_states = None
                self._running[row] = self._running[-1]
                self._running.pop()


def _fail(sequences: list[Sequence], message: str) -> None:
    for sequence in sequences:
        sequence.finish("error", message)
        sequence.on_progress()
