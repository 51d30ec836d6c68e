"""Giving freed memory back to the system.

glibc keeps what each thread has freed, for that thread. A server's work moves between threads, so its
resident memory would creep up to the sum of their peaks.
"""

import ctypes
import threading
from contextlib import suppress

_SECONDS = 2.0


def trim_until(closed: threading.Event) -> None:
    with suppress(AttributeError, OSError, TypeError):  # Other C libraries have no such call.
        trim = ctypes.CDLL(None).malloc_trim
        while not closed.wait(_SECONDS):
            trim(0)
