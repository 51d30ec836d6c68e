"""The drafter that needs no training: summaries and edits mostly repeat their source."""

import math
from collections import defaultdict
from collections.abc import Mapping
from weakref import WeakKeyDictionary

from blockdraft.runtime.drafting.acceptance import AcceptanceStats, Estimates
from blockdraft.runtime.drafting.base import Proposer
from blockdraft.runtime.drafting.draft import Draft
from blockdraft.runtime.drafting.prices import Prices
from blockdraft.runtime.search.sequence import Sequence

_MAX_MATCH = 16  # a longer one says little more
_CONTEXT = 12  # So many tokens before a match, on each side, are searched for shared words.
_CONTEXT_WEIGHT = 0.3  # Each shared word counts this much, and a matched token counts 1.


class _SourceIndex:
    def __init__(self, keys: list[int]) -> None:
        self.keys = keys
        self.positions: dict[int, list[int]] = defaultdict(list)
        for position, key in enumerate(keys[:-1]):  # nothing follows the last token
            self.positions[key].append(position)

    def rate(self, end: int, recent: list[int]) -> tuple[float, int]:
        """Return the score and the length of the match between `recent` and the source up to `end`."""
        length, longest = 1, min(end + 1, len(recent), _MAX_MATCH)
        while length < longest and self.keys[end - length] == recent[-1 - length]:
            length += 1
        # A summary that skips a few words is still in the same sentence, which shared context shows.
        start = end + 1 - length
        shared = set(recent[:-length][-_CONTEXT:]).intersection(self.keys[max(0, start - _CONTEXT) : start])
        return length + _CONTEXT_WEIGHT * len(shared), length

    def confidences(self, end: int, length: int, lead: float, count: int) -> list[float]:
        """These are a logistic fit to BART's summaries. `lead` is the match's score minus the next best's."""
        breaks = [key < 0 for key in self.keys[end : end + count + 1]]
        log_odds = [
            0.45
            + 0.75 * math.log(length + at)
            - 1.3 * (breaks[at] + breaks[at + 1])  # copying ends at punctuation
            + (0 if at else 0.6 * math.log1p(lead) - 1.1)
            for at in range(count)
        ]
        return [1 / (1 + math.exp(-logit)) for logit in log_odds]


class CopyDrafter(Proposer):
    """Continues the longest match of the output's end in the source."""

    def __init__(self, match_keys: Mapping[int, int]) -> None:
        """Tokens match if they have the same key. A negative key stands for punctuation."""
        self._keys = match_keys
        self._sources: WeakKeyDictionary[Sequence, _SourceIndex] = WeakKeyDictionary()

    def draft(self, batch: list[Sequence], limits: list[int], estimates: Estimates) -> list[Draft]:
        return [self._draft(sequence, limit) for sequence, limit in zip(batch, limits, strict=True)]

    def remove(self, sequence: Sequence) -> None:
        self._sources.pop(sequence, None)

    def should_draft(self, stats: AcceptanceStats, prices: Prices, throughput: float) -> bool:
        return True  # it costs nothing

    def _draft(self, sequence: Sequence, limit: int) -> Draft:
        if not limit:
            return Draft()
        if (forced := sequence.rules.forced(sequence.generated)) is not None:
            return Draft([forced], [1.0])
        if sequence not in self._sources:
            self._sources[sequence] = _SourceIndex([self._keys[token] for token in sequence.source_ids])
        source = self._sources[sequence]
        recent = [self._keys[token] for token in sequence.tokens[-_MAX_MATCH - _CONTEXT :]]
        matches = [(*source.rate(end, recent), end) for end in source.positions.get(recent[-1], ())]
        if not matches:
            return Draft()
        (score, length, end), *others = sorted(matches, key=lambda match: -match[0])  # the earliest of equals
        lead, tokens = score - (others[0][0] if others else 0), sequence.source_ids[end + 1 : end + 1 + limit]
        return Draft(tokens, source.confidences(end, length, lead, len(tokens)))
