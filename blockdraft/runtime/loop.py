"""The one thread that steps the batch.

Callers only put messages on a queue and hold no lock, so an interrupt in a caller cannot leave it stuck.
"""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from blockdraft.engines.backends import Backend
from blockdraft.engines.budget import ThreadBudget
from blockdraft.engines.rows import Row, Source, Tree
from blockdraft.errors import BlockdraftError, ClosedError, EngineError, summarise
from blockdraft.runtime import step
from blockdraft.runtime.drafting.planner import Planner
from blockdraft.runtime.request import Call, Request
from blockdraft.runtime.scheduler import Scheduler

logger = logging.getLogger(__name__)

CLOSED = "This Generator is closed. Load a new one."
WAS_CLOSED = "The Generator was closed."  # This is the error of an input that was unfinished by then.

Value = TypeVar("Value")


class _Thread(threading.Thread):
    """A loop or an encoder. It is a daemon so that exit reaches the finaliser that ends it."""

    def __init__(self, name: str, target: Callable[[], None]) -> None:
        super().__init__(name=f"blockdraft-{name}", target=target, daemon=True)


class Loop:
    """Each turn retires finished requests, admits and encodes new ones, and steps those that are running.

    Short sources are encoded between steps. Long ones are encoded on a thread for their length class.
    """

    def __init__(self, backend: Backend, planner: Planner, budget: ThreadBudget) -> None:
        self.verifier, self.process = backend.engines["verifier"], os.getpid()
        self.failure: BaseException | None = None  # This is what left the engine unusable.
        self.on_step: Callable[[int], None] = lambda rows: None
        self._backend, self._planner, self._budget = backend, planner, budget
        self._scheduler, self._running = Scheduler(self.verifier.capabilities), list[Request]()
        self._encoding: dict[int | None, tuple[_Thread, list[Request]]] = {}  # The key is a length class.
        self._exclusive = deque[tuple[Callable[[], Any], Future[Any]]]()
        self._inbox, self._closed = SimpleQueue[Callable[[], None] | None](), False
        self._thread = _Thread("loop", self._run)
        self._thread.start()

    def submit(self, call: Call, requests: list[Request]) -> None:
        for request in requests:
            request.call = call
        if requests:
            self._send(partial(self._scheduler.add, call, requests))

    def run_alone(self, work: Callable[[], Value]) -> Value:
        """Run `work` on the loop's thread once the running requests have ended. No other joins meanwhile."""
        future, done = Future[Value](), SimpleQueue[object]()
        future.add_done_callback(done.put)  # Waiting on the future itself would take its lock.
        self._send(partial(self._exclusive.append, (work, future)))
        done.get()
        return future.result()

    def close(self) -> None:
        """Fail what is unfinished and free the engines. After a fork, those are the parent's to free."""
        self._closed = True
        self._inbox.put(None)
        # The garbage collector may call this on one of Blockdraft's threads, for which the loop would wait.
        if self.process == os.getpid() and not threading.current_thread().name.startswith("blockdraft-"):
            self._thread.join()

    def _send(self, message: Callable[[], None]) -> None:
        if threading.current_thread() is self._thread:
            raise BlockdraftError(
                "A drafter cannot call the Generator that it drafts for. Load a second one."
            )
        self._inbox.put(message)
        if self._closed:  # This is read after the put, so a message is either handled or refused.
            raise ClosedError(CLOSED)

    def _run(self) -> None:
        is_busy = False
        while True:
            try:
                if is_busy and self._inbox.empty():
                    self._budget.take_turn(self)
                    is_busy = self._turn()
                    continue
                if not is_busy:
                    self._budget.leave(self)
                if (message := self._inbox.get()) is None:
                    break
                message()
                message, is_busy = None, True  # An idle loop must not keep a caller's objects alive.
            except BaseException as error:
                logger.error("Decoding failed: %s", summarise(error))
                is_busy, self.failure = self.failure is None, self.failure or error
        self._budget.leave(self)
        self._abandon(WAS_CLOSED, None)
        for thread, _ in self._encoding.values():
            thread.join()
        try:
            self._backend.close()
        except EngineError as error:
            logger.warning("%s", error)
        del self.verifier, self._backend, self._planner, self._budget

    def _turn(self) -> bool:
        """Return whether there may be more to do before the next message."""
        if self.failure is not None:
            message = f"Decoding failed: {summarise(self.failure)}. Load the model again."
            self._abandon(message, EngineError(message))
            return False
        self._release([request for request in self._running if request.finish_reason])
        if not self._exclusive:
            has_changed = self._admit()
        elif has_changed := not self._scheduler.admitted:
            self._run_exclusive(*self._exclusive.popleft())
        # A call's rows wait for its own sources, since together they decode faster than one after another.
        filling = {request.call for _, requests in self._encoding.values() for request in requests}
        if all(request.call in filling for request in self._running):
            return has_changed
        for batch in self._scheduler.next_passes(self._running):
            if batch[0] in self._running:  # A failure sends all rows back to the queue.
                self._step(batch)
        return True

    def _admit(self) -> bool:
        has_changed = False
        for joining, displaced in self._scheduler.schedule(busy=self._encoding):
            self._release(displaced)
            has_changed |= bool(joining or displaced)
            if not joining:
                continue
            for request in joining:
                request.started_at = request.started_at or time.perf_counter()
            if length_class := joining[0].call.length_class:
                self._start_encoder(length_class, joining)
                continue
            self._running += joining
            with self._isolating(joining):
                step.encode(self.verifier, joining)
        return has_changed

    def _start_encoder(self, length_class: int, requests: list[Request]) -> None:
        thread = _Thread("encoder", partial(self._encode_aside, length_class, requests))
        self._encoding[length_class] = thread, requests
        try:
            thread.start()
        except RuntimeError as error:  # The system is out of threads or memory.
            self._join(length_class, error)

    def _encode_aside(self, length_class: int, requests: list[Request]) -> None:
        try:
            with self._budget.encoding[length_class]:
                step.encode(self.verifier, requests)
            self._inbox.put(partial(self._join, length_class, None))
        except BaseException as error:
            self._inbox.put(partial(self._join, length_class, error))

    def _join(self, length_class: int, error: BaseException | None) -> None:
        _, requests = self._encoding.pop(length_class)
        if self.failure is None:
            self._running += requests
            if error is not None:
                self._recover(error, requests)

    def _step(self, batch: list[Request]) -> None:
        with self._isolating(batch):
            self.on_step(len(batch))
            step.step(self.verifier, self._planner, batch)
            self._scheduler.record_pass(batch)
            for request in batch:
                request.record_pass()

    def _release(self, requests: list[Request]) -> None:
        with self._isolating([]):
            for request in requests:
                step.remove(self.verifier, request)
                self._running.remove(request)
                self._scheduler.release(request)

    def _run_exclusive(self, work: Callable[[], Any], future: Future[Any]) -> None:
        try:
            try:
                value = work()
            finally:
                self._reset()
            future.set_result(value)
        except BaseException as error:
            future.set_exception(error)

    @contextmanager
    def _isolating(self, suspects: list[Request]) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._recover(error, suspects)

    def _recover(self, error: BaseException, suspects: list[Request]) -> None:
        """A request fails only when it has failed alone. The others start again, the longest by itself.

        This raises if the engine cannot decode even a source of one token.
        """
        self._reset()
        self.verifier.encode([row := Row(Source.of_probe([0], self._backend.bundle.manifest))])
        self.verifier.score({row: Tree.chain([0])})
        self._reset()
        if len(suspects) == 1:
            cause = f"Its {suspects[0].source.length:,} tokens could not be decoded"
            suspects[0].fail(f"{cause}: {summarise(error.__cause__ or error)}. If memory ran out, split it.")
        elif unfinished := [request for request in suspects if request.finish_reason is None]:
            max(unfinished, key=lambda request: request.source.length).runs_alone = True
        while self._running:
            self._scheduler.release(self._running.pop())

    def _reset(self) -> None:
        for engine in self._backend.engines.values():
            engine.reset()

    def _abandon(self, message: str, exception: Exception | None) -> None:
        requests, self._running = self._scheduler.requests, []
        self._scheduler.clear()
        while self._exclusive:
            self._exclusive.popleft()[1].set_exception(exception or ClosedError(CLOSED))
        for request in requests:
            request.fail(message, exception)
