"""Which requests share the batch. They join and leave between steps, from any thread."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain

from blockdraft.errors import BlockdraftError, summarise
from blockdraft.runtime.model.verifier import Verifier
from blockdraft.runtime.scheduling.request import Request

logger = logging.getLogger(__name__)

_LINGER_SECONDS = 1  # of the background thread, so that each request need not start one


class Scheduler:
    """Whoever waits for a result takes a turn at stepping the whole batch. Async callers share one thread."""

    def __init__(self, verifier: Verifier, step: Callable[[list[Request]], None]) -> None:
        self._verifier, self._run_step = verifier, step
        self._running: list[Request] = []  # only the thread whose turn it is may change it
        self._state = threading.Condition()  # guards the four below
        self._waiting = deque[deque[Request]]()  # a lane for each `submit`; they take free rows in turn
        self._stepping = self._closed = self._driven = False
        self.failure: Exception | None = None  # the last that ended a step
        self.on_step: Callable[[int], None] = lambda rows: None

    def submit(self, requests: list[Request], *, in_background: bool = False) -> None:
        with self._state:
            self._require_open()
            if not requests:
                return
            # Longest first: neighbours need little padding, and the cache never has to widen.
            self._waiting.append(deque(sorted(requests, key=lambda request: -request.source_length)))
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
            self._end_turn()

    @contextmanager
    def exclusive(self) -> Iterator[Verifier]:
        """The verifier with an empty batch: running requests are finished first, and waiting ones wait."""
        with self._state:
            self._state.wait_for(lambda: not self._stepping)
            self._require_open()
            self._stepping = True
        try:
            while self._running:
                self._step(admit=False)
            try:
                yield self._verifier
            finally:
                self._verifier.model.reset()
        finally:
            self._end_turn()

    def close(self) -> None:
        with self._state:
            if self._closed:
                return
            self._closed = True
            self._state.notify_all()
            self._state.wait_for(lambda: not self._stepping)
            _fail([*self._running, *chain(*self._waiting)], "The Generator was closed.")
            self._running.clear()
            self._waiting.clear()
            del self._verifier, self._run_step

    def _end_turn(self) -> None:
        with self._state:
            self._stepping = False
            self._state.notify_all()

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

    def _step(self, *, admit: bool = True) -> None:
        """A request that was finished from outside, to cancel it, leaves first."""
        try:
            self._retire()
            if admit:
                self._admit()
            if self._running:
                self.on_step(len(self._running))
                self._run_step(self._running)
            for request in self._running:
                request.on_progress()
            self._retire()
        except BaseException as error:  # an interrupt too: the cache may be half written
            if isinstance(error, Exception):
                self.failure = error
            _fail(self._running, f"Its batch was abandoned: {summarise(error)}. Send it again.")
            self._running.clear()
            self._verifier.model.reset()
            raise

    def _admit(self) -> None:
        live = len(self._running)
        with self._state:
            while self._waiting and ((lane := self._waiting[0])[0].finish_reason or self._fits(lane[0])):
                if (request := lane.popleft()).finish_reason is None:
                    request.started_at = time.perf_counter()
                    self._running.append(request)
                if lane:
                    self._waiting.rotate(-1)
                else:
                    self._waiting.popleft()
        # Neighbours of similar length are encoded together.
        if joined := sorted(self._running[live:], key=lambda request: -request.source_length):
            for request, states in zip(joined, self._verifier.add([new.row for new in joined]), strict=True):
                request.sequence.encoder_states = states

    def _fits(self, request: Request) -> bool:
        if len(self._running) == self._verifier.model.max_rows:
            return False
        batch = [*self._running, request]
        padded_tokens = len(batch) * max(member.source_length for member in batch)
        return len(batch) == 1 or all(
            len(batch) <= member.options.batch_size and padded_tokens <= member.options.batch_tokens
            for member in batch
        )

    def _retire(self) -> None:
        for request in self._running[::-1]:
            if request.finish_reason is not None:
                self._verifier.remove(request.row)
                request.sequence.encoder_states = None
                self._running.remove(request)


def _fail(requests: list[Request], message: str) -> None:
    for request in requests:
        request.finish("error", message)
        request.on_progress()
