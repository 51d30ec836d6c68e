"""Which sources the CPU encodes together. Padding costs as much as text, so there must be little."""

from collections.abc import Iterator

from blockdraft.bundle import contract
from blockdraft.engines.base import Engine

_MAX_TOKENS = 256  # of a run; more gain nothing
_MAX_PADDING_TOKENS = 12  # for each source; so few cost less than reading the weights once more


def encoder_runs(encoder: Engine, lengths: list[int], start: int = 0) -> Iterator[range]:
    """Neighbours of similar length, from `start` on. An encoder that cannot mask gets no padding."""
    allowed = _MAX_PADDING_TOKENS if contract.SOURCE_LENGTHS in encoder.inputs else 0
    for stop in range(start + 1, len(lengths) + 1):
        longer = lengths[start : stop + 1]
        padded = len(longer) * max(longer)
        is_wasteful = padded - sum(longer) > allowed * (len(longer) - 1)
        if stop == len(lengths) or padded > _MAX_TOKENS or is_wasteful:
            yield range(start, stop)
            start = stop
