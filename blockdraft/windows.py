"""How much input is read ahead, to be sorted by length and batched."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

_MAX_BATCHES = 32
_MAX_CHARACTERS = 64_000  # output waits for its window, and a kill loses it, so long texts get short windows

Item = TypeVar("Item")


def windows(
    items: Iterable[Item],
    batch_size: int,
    size_of: Callable[[Item], int],
    more_is_coming: Callable[[], bool] = lambda: True,
) -> Iterator[list[Item]]:
    window: list[Item] = []
    size = 0
    for item in items:
        window.append(item)
        size += size_of(item)
        is_full = len(window) >= batch_size * _MAX_BATCHES or (
            len(window) >= batch_size and size >= _MAX_CHARACTERS
        )
        if batch_size == 1 or is_full or not more_is_coming():
            yield window
            window, size = [], 0
    if window:
        yield window
