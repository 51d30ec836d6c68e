"""One budget of threads for several models."""

import threading
import time
from collections import defaultdict
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from blockdraft.engines.native.program import new_pool
from blockdraft.engines.threads import available_threads
from blockdraft.options import MAX_THREADS, require_count

_MAX_OWED_SECONDS = 0.25


class ThreadBudget:
    """Models that share one take turns, and each has all of the threads during its turn.

    The next turn goes to the busy model that has had least time. So they share time and not passes, and a
    small model runs many passes for each of a large one's.
    """

    def __init__(self, threads: int | None = None) -> None:
        self.threads = available_threads() if threads is None else threads
        require_count("threads", self.threads, MAX_THREADS)
        # Long sources are encoded beside the turns, but only one at a time in each length class.
        self.encoding = defaultdict[int, threading.Lock](threading.Lock)
        self._changed, self._seconds = threading.Condition(), dict[object, float]()  # Each key is busy.
        # A model waits for a whole pass of another, and may finish before it has had as much time itself.
        self._owed = WeakKeyDictionary[object, float]()
        self._holder: object = None
        self._since = 0.0

    @cached_property
    def pool(self) -> Any:
        """Return the fused engine's threads, or None if that is not built."""
        return new_pool(self.threads)

    def take_turn(self, model: object) -> None:
        """End the model's turn, if it has one, and wait for its next."""
        with self._changed:
            seconds = self._seconds
            if model not in seconds:  # Idle time is not saved up.
                seconds[model] = min(seconds.values(), default=0.0) - self._owed.pop(model, 0.0)
            self._end_turn(model)
            self._changed.wait_for(lambda: self._holder is None and seconds[model] == min(seconds.values()))
            self._holder, self._since = model, time.perf_counter()

    def leave(self, model: object) -> None:
        """Call this when the model has nothing more to do."""
        with self._changed:
            self._end_turn(model)
            if (own := self._seconds.pop(model, None)) is not None and self._seconds:
                self._owed[model] = min(min(self._seconds.values()) - own, _MAX_OWED_SECONDS)

    def _end_turn(self, model: object) -> None:
        if self._holder is model:
            self._seconds[model] += time.perf_counter() - self._since
            self._holder = None
            self._changed.notify_all()
