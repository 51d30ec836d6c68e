"""Time the periodic tasks of a long run."""

import time


class Ticker:
    def __init__(self, seconds: float = 30) -> None:
        self._seconds = seconds
        self._last = time.monotonic()

    def due(self) -> bool:
        """Return whether the interval has passed, and if so start the next one."""
        if due := time.monotonic() - self._last >= self._seconds:
            self._last = time.monotonic()
        return due
