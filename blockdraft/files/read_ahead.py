"""Reading ahead in a thread, to tell input that is available from input that has yet to arrive."""

import queue
import threading
from collections.abc import Iterator

from blockdraft.files.layout import Record

_READ_AHEAD = 64
_WAIT_SECONDS = 0.02


class ReadAhead:
    def __init__(self, records: Iterator[Record]) -> None:
        self._queue: queue.Queue[Record | Exception | None] = queue.Queue(_READ_AHEAD)
        self._peeked: list[Record | Exception | None] = []
        threading.Thread(target=self._read, args=(records,), daemon=True).start()

    def __iter__(self) -> Iterator[Record]:
        while (item := self._peeked.pop() if self._peeked else self._queue.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item

    def more_is_coming(self) -> bool:
        try:
            self._peeked = self._peeked or [self._queue.get(timeout=_WAIT_SECONDS)]
        except queue.Empty:
            return False
        return isinstance(self._peeked[0], Record)

    def _read(self, records: Iterator[Record]) -> None:
        try:
            for record in records:
                self._queue.put(record)
            self._queue.put(None)
        except Exception as error:
            self._queue.put(error)
