"""Which drafted tokens the verifier accepts."""

from dataclasses import dataclass
from typing import Protocol


class Verification(Protocol):
    def accepts(self, token: int, best_ids: list[int], best_scores: list[float]) -> bool:
        """Whether a drafted token may stand, given the verifier's candidates there, best first."""


@dataclass(frozen=True)
class SpecVerification:
    """Accept a token among the `beta` best whose logit is within `tau` of the best. Beta 1 is greedy."""

    beta: int
    tau: float

    def accepts(self, token: int, best_ids: list[int], best_scores: list[float]) -> bool:
        return (
            token in best_ids[: self.beta] and best_scores[0] - best_scores[best_ids.index(token)] <= self.tau
        )
