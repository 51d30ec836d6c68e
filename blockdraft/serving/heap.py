"""Giving freed memory back to the system. Only glibc has these calls, or needs them.

It keeps what each thread has freed, for that thread. A server's work moves between threads, so its resident
memory would creep up to the sum of their peaks.
"""

import ctypes
import platform
import threading

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# A block of this size gets a mapping of its own. NumPy asks for huge pages for such blocks, and in the heap
# that request would outlast them.
_LARGE_BYTES = 4 << 20
_SECONDS = 2.0


def keep_small(until: threading.Event) -> None:
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    for setting in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):  # Left alone, they rise to 64 and 32 MB.
        libc.mallopt(setting, _LARGE_BYTES)

    def trim() -> None:
        while not until.wait(_SECONDS):
            libc.malloc_trim(0)

    threading.Thread(target=trim, name="blockdraft-heap", daemon=True).start()
