"""The verifier as its own drafter, as in Jacobi decoding. It pays where a second token is almost free."""

from blockdraft.runtime.drafting.base import Draft
from blockdraft.runtime.search.sequence import Sequence

_CONFIDENCE = 0.1  # t5-base's hit rate on news


class LookaheadDrafter:
    """What the verifier predicted after a rejected token may also follow the right one."""

    def draft(self, batch: list[Sequence], limits: list[int]) -> list[list[int]]:
        guesses = ([token for token in it.foreseen if token != it.tokens[-1]][:1] for it in batch)
        return [Draft(it, [_CONFIDENCE] * len(it)) for it in guesses]
