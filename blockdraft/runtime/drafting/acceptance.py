"""How likely a drafter's tokens are to be accepted, learnt online from its recent drafts."""

import math
from dataclasses import dataclass

from blockdraft.runtime.drafting.draft import Draft

_MIN_LEARNING_RATE = 0.12  # The shift moves by this much for each token, and by more at first.
_SHIFT_RANGE = (-5.0, 3.0)  # bounded, so that a long run of luck is soon forgotten
_WINDOW = 10  # drafts
_MAX_BACKOFF = 31  # steps


class AcceptanceStats:
    """Calibrates a drafter's confidence by one shift of its log-odds."""

    def __init__(self, *, warmed_up: bool = False) -> None:
        self.acceptance_rate = 0.7  # This counts the first tokens of recent drafts.
        self._shift, self.odds_factor = 0.0, 1.0
        self._seen = 100 if warmed_up else 0
        self._backoff = self._skipped = 0  # It sits out so many steps, and has sat out so many.

    def prob(self, confidence: float) -> float:
        odds = confidence * self.odds_factor
        return odds / (odds + 1 - confidence)

    def path_probs(self, draft: Draft) -> list[float]:
        """Return, for each token, the probability that it and its ancestors will be accepted."""
        probs, left = [], [0.0] * len(draft.tokens) + [1.0]  # Each node has this left for more children.
        for node, (parent, confidence) in enumerate(zip(draft.parents, draft.confidences, strict=True)):
            probs.append(prob := left[parent] * self.prob(confidence))
            left[parent] -= prob
            left[node] = prob
        return probs

    def observe(self, draft: Draft, accepted: list[int]) -> None:
        """A draft need not have been verified: the verifier's own token judges its start for free."""
        for index, is_hit in draft.judged(accepted):
            confidence = draft.confidences[index]
            if index == 0 and confidence < 1:  # a forced token says nothing of the drafter
                self.acceptance_rate += (is_hit - self.acceptance_rate) / _WINDOW
                if is_hit:
                    self._backoff = 0
            self._seen += 1
            step = max(_MIN_LEARNING_RATE, self._seen**-0.5) * (is_hit - self.prob(confidence))
            self._shift = min(max(self._shift + step, _SHIFT_RANGE[0]), _SHIFT_RANGE[1])
            self.odds_factor = math.exp(self._shift)

    def should_draft(self, break_even: float) -> bool:
        """Back off exponentially while the acceptance rate is below `break_even`. A hit ends that."""
        is_losing = self.acceptance_rate < break_even
        if is_losing and self._skipped < self._backoff:
            self._skipped += 1
            return False
        self._skipped, self._backoff = 0, min(2 * self._backoff + 1, _MAX_BACKOFF) if is_losing else 0
        return True


@dataclass(frozen=True, eq=False)
class AcceptanceEstimate:
    """Shared by rows that stop drafting together, once their path probabilities sum to under `threshold`."""

    stats: AcceptanceStats
    threshold: float
    branching: bool = False  # The draft may be a tree.
    floor: float = 0.0  # A branch needs at least this path probability.


Estimates = list[AcceptanceEstimate | None]

# This one is for a fixed block. It takes a drafter's confidences as they are, and never learns.
FULL_TREE = AcceptanceEstimate(AcceptanceStats(), 0, branching=True)
