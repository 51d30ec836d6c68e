"""How far a drafter can be believed, learnt from what the verifier has said of its recent drafts."""

import math
from dataclasses import dataclass

from blockdraft.runtime.drafting.base import Draft

_SETTLED_STEP = 0.12  # of the shift for each token; the first steps are larger
_SHIFTS = (-5.0, 3.0)  # bounded, so that a long run of luck is soon forgotten
_MEMORY = 10  # drafts
_LONGEST_REST = 31  # steps


class TrackRecord:
    """Corrects a drafter's confidence by one shift of its log-odds, fitted online."""

    def __init__(self, *, settled: bool = False) -> None:
        self.hit_rate = 0.7  # of the first tokens of recent drafts
        self._shift, self._odds_factor = 0.0, 1.0
        self._seen = 100 if settled else 0
        self._rest = self._rested = 0

    def chance(self, confidence: float) -> float:
        odds = confidence * self._odds_factor
        return odds / (odds + 1 - confidence)

    def chances(self, draft: Draft) -> list[float]:
        """For each token, that it and all before it will be accepted."""
        chances, chance = [], 1.0
        for confidence in draft.confidences:
            chances.append(chance := chance * self.chance(confidence))
        return chances

    def observe(self, draft: Draft, truth: list[int]) -> None:
        """A draft need not have been verified: the verifier's own token judges its start for free."""
        for at, (token, confidence, actual) in enumerate(zip(draft, draft.confidences, truth, strict=False)):
            if at == 0 and confidence < 1:  # a forced token says nothing of the drafter
                self.hit_rate += ((token == actual) - self.hit_rate) / _MEMORY
                self._rest = 0 if token == actual else self._rest
            self._seen += 1
            step = max(_SETTLED_STEP, self._seen**-0.5) * ((token == actual) - self.chance(confidence))
            self._shift = min(max(self._shift + step, _SHIFTS[0]), _SHIFTS[1])
            self._odds_factor = math.exp(self._shift)
            if token != actual:
                break

    def takes_turn(self, break_even: float) -> bool:
        """A drafter that does not pay rests twice as long after each miss. A hit ends that."""
        if self.hit_rate < break_even and self._rested < self._rest:
            self._rested += 1
            return False
        self._rested = 0
        self._rest = min(2 * self._rest + 1, _LONGEST_REST) if self.hit_rate < break_even else 0
        return True


@dataclass(frozen=True, eq=False)
class Outlook:
    """Shared by rows that stop drafting together: when the sum of their chances falls below `floor`."""

    record: TrackRecord
    floor: float
