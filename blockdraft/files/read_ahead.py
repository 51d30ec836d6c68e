"""Reading ahead in a thread, to tell input that is available from input that has yet to arrive."""

import queue
import threading
import time
from collections.abc import Iterator
from itertools import islice
from typing import Generic, TypeVar

Item = TypeVar("Item")

_READ_AHEAD = 64
_WAIT_SECONDS = 0.02


class ReadAhead(Generic[Item]):
    def __init__(self, items: Iterator[Item]) -> None:
        self._queue: queue.Queue[Item | Exception | None] = queue.Queue(_READ_AHEAD)
        self._peeked: list[Item | Exception | None] = []
        self._items = self._received()
        threading.Thread(target=self._read, args=(items,), daemon=True).start()

    def __iter__(self) -> Iterator[Item]:
        return self._items

    def more_is_coming(self, seconds: float = _WAIT_SECONDS) -> bool:
        try:
            self._peeked = self._peeked or [self._queue.get(timeout=seconds)]
        except queue.Empty:
            return False
        return not isinstance(self._peeked[0], Exception | None)

    def take(self, count: int, seconds: float) -> list[Item]:
        """Wait for one item, and return it with those that arrive within `seconds`, up to `count` in all."""
        taken = list(islice(self._items, 1))
        deadline = time.monotonic() + seconds
        while 0 < len(taken) < count and self.more_is_coming(max(deadline - time.monotonic(), 0)):
            taken.append(next(self._items))
        return taken

    def _received(self) -> Iterator[Item]:
        while (item := self._peeked.pop() if self._peeked else self._queue.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item

    def _read(self, items: Iterator[Item]) -> None:
        try:
            for item in items:
                self._queue.put(item)
            self._queue.put(None)
        except Exception as error:
            self._queue.put(error)
