"""Refusing a source that the model or the machine cannot take."""

import operator
from collections.abc import Iterable

from blockdraft.bundle.manifest import Model
from blockdraft.engines.base import Capabilities
from blockdraft.engines.memory import total_memory
from blockdraft.errors import InputError

_MAX_MEMORY_SHARE = 0.75  # One source may need this much.


def whole_numbers(ids: Iterable[int]) -> list[int]:
    try:
        return list(map(operator.index, ids))
    except TypeError as error:
        raise InputError(f"These are not token ids: {error}. Give a list of whole numbers.") from error


class SourceLimits:
    def __init__(self, model: Model, capabilities: Capabilities, pad: int | None) -> None:
        self._vocabulary, self._capabilities, self._pad = model.source_vocabulary, capabilities, pad
        self._memory = total_memory()

    def checked_ids(self, source_ids: Iterable[int]) -> list[int]:
        """Return a caller's ids without the padding on either side, which the model would read."""
        ids, limit = whole_numbers(source_ids), self._capabilities.max_source_tokens
        real = [index for index, token in enumerate(ids) if token != self._pad]
        ids = ids[real[0] : real[-1] + 1] if real else []
        if not 0 < len(ids) <= limit:
            raise InputError(f"The source has {len(ids)} ids, padding aside. Give 1 to {limit}.")
        if min(ids) < 0 or max(ids) >= self._vocabulary:
            raise InputError(f"The source has an unknown id. Give ids from 0 to {self._vocabulary - 1}.")
        self.require_memory(len(ids))
        return ids

    def require_memory(self, length: int) -> None:
        """A system that overcommits memory would kill the process rather than fail the allocation."""
        needed = self._capabilities.source_bytes(length)
        if needed > _MAX_MEMORY_SHARE * self._memory:
            raise InputError(
                f"A source of {length:,} tokens needs about {needed / 1e9:,.1f} GB of memory, too much of "
                f"the {self._memory / 1e9:,.1f} GB here. Split it."
            )
