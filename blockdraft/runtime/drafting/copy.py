"""The drafter that needs no training: summaries and edits mostly repeat their source."""

import math
from collections import defaultdict
from functools import cache
from weakref import WeakKeyDictionary

from blockdraft.runtime.drafting.acceptance import AcceptanceStats
from blockdraft.runtime.drafting.base import Proposer
from blockdraft.runtime.drafting.costs import Prices
from blockdraft.runtime.drafting.draft import Draft
from blockdraft.runtime.search.rules import RuleBook
from blockdraft.runtime.search.sequence import Sequence
from blockdraft.text.tokenizer import Tokenizer

_MAX_MATCH = 16  # a longer one says little more
_CONTEXT = 12  # tokens before a match, on each side, that are searched for shared words
_CONTEXT_WEIGHT = 0.3  # of each shared word, against 1 for a matched token


class _Source:
    def __init__(self, pieces: list[str]) -> None:
        self.pieces = pieces
        self.positions: dict[str, list[int]] = defaultdict(list)
        for position, piece in enumerate(pieces[:-1]):  # nothing follows the last token
            self.positions[piece].append(position)

    def rate(self, end: int, recent: list[str]) -> tuple[float, int]:
        """The score and the length of the match between `recent` and the source up to `end`."""
        length, longest = 1, min(end + 1, len(recent), _MAX_MATCH)
        while length < longest and self.pieces[end - length] == recent[-1 - length]:
            length += 1
        # A summary that skips a few words is still in the same sentence, which shared context shows.
        start = end + 1 - length
        shared = set(recent[:-length][-_CONTEXT:]).intersection(self.pieces[max(0, start - _CONTEXT) : start])
        return length + _CONTEXT_WEIGHT * len(shared), length

    def confidences(self, end: int, length: int, lead: float, count: int) -> list[float]:
        """A logistic fit to bart-large-cnn's summaries. `lead` is the match's score minus the next best's."""
        breaks = [not any(map(str.isalnum, piece)) for piece in self.pieces[end : end + count + 1]]
        log_odds = [
            0.45
            + 0.75 * math.log(length + at)
            - 1.3 * (breaks[at] + breaks[at + 1])  # copying ends at punctuation
            + (0 if at else 0.6 * math.log1p(lead) - 1.1)
            for at in range(count)
        ]
        return [1 / (1 + math.exp(-logit)) for logit in log_odds]


class CopyDrafter(Proposer):
    """Continues the longest match of the output's end in the source, ignoring case and leading spaces."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._piece = cache(lambda token: tokenizer.decode([token]).lower() or f"<{token}>")
        self._sources: WeakKeyDictionary[RuleBook, _Source] = WeakKeyDictionary()  # beams share their rules

    def draft(self, batch: list[Sequence], limits: list[int]) -> list[Draft]:
        return [self._draft(sequence, limit) for sequence, limit in zip(batch, limits, strict=True)]

    def should_draft(self, stats: AcceptanceStats, prices: Prices, throughput: float) -> bool:
        return True  # it costs nothing

    def _draft(self, sequence: Sequence, limit: int) -> Draft:
        if not limit:
            return Draft()
        if (forced := sequence.rules.forced(sequence.generated)) is not None:
            return Draft([forced], [1.0])
        if sequence.rules not in self._sources:
            self._sources[sequence.rules] = _Source([self._piece(token) for token in sequence.source_ids])
        source = self._sources[sequence.rules]
        recent = [self._piece(token) for token in sequence.tokens[-_MAX_MATCH - _CONTEXT :]]
        matches = [(*source.rate(end, recent), end) for end in source.positions.get(recent[-1], ())]
        if not matches:
            return Draft()
        (score, length, end), *others = sorted(matches, key=lambda match: -match[0])  # the earliest of equals
        lead, tokens = score - (others[0][0] if others else 0), sequence.source_ids[end + 1 : end + 1 + limit]
        return Draft(tokens, source.confidences(end, length, lead, len(tokens)))
