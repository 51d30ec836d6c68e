"""Growing a draft from a network's candidates, the likeliest path first."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from heapq import heappop, heappush
from typing import NamedTuple

from blockdraft.engines.drafts import Acceptance, DraftGrower, DraftPlan
from blockdraft.engines.rows import Row
from blockdraft.runtime.drafting.acceptance import AcceptanceEstimate
from blockdraft.runtime.drafting.draft import Draft
from blockdraft.runtime.search.sequence import Sequence

MAX_CONFIDENCE = 0.99  # only a forced token is certain

Prediction = tuple[list[int], list[float]]  # the best next tokens and their probabilities, descending


class FrontierNode(NamedTuple):
    """The best child of `parent` that has not been drafted."""

    cost: float  # This is minus its path probability.
    parent: int
    confidence: float
    children: list[tuple[int, float]]  # These are it and its later siblings, as the network gave them.
    path: list[int]  # This leads to the parent.
    rest: float  # The network gives this probability to all but the earlier siblings.
    prob: float  # With this probability the parent is accepted, and none of the earlier siblings.


class DraftBuilder:
    """Builds one sequence's draft. That is a chain, unless its estimate allows branches."""

    def __init__(self, sequence: Sequence, limit: int, estimate: AcceptanceEstimate | None) -> None:
        self.sequence, self.room, self.estimate = sequence, limit, estimate
        self.draft = Draft()
        self.path, self.prob = list(sequence.tokens), 1.0  # These are the newest node's. It is extended next.
        self.branching = estimate is not None and estimate.branching
        self.final_tokens = sequence.rules.eos_tokens  # nothing is drafted after these
        self._frontier: list[FrontierNode] = []  # a heap

    @property
    def depth(self) -> int:
        return len(self.path) - len(self.sequence.tokens)

    def extend(self, ids: list[int], probs: list[float]) -> bool:
        """Given what may follow `path`, draft the frontier's likeliest token. Return whether to go on."""
        if math.isnan(sum(probs)):
            self.prob = math.nan
            return False
        if ids and (children := self.allowed(self.path, ids, probs)):
            self._push(len(self.draft.tokens) - 1, children, self.path, 1.0, self.prob)
        return self._take_likeliest() and self.room > 0

    def add_leaves(self) -> None:
        """Fill the remaining room from the frontier, which needs no more runs."""
        while self.room and self._take_likeliest():
            pass

    def allowed(self, path: list[int], ids: list[int], probs: list[float]) -> list[tuple[int, float]]:
        """Return the candidates that the rules let follow `path`, with their confidences."""
        rules = self.sequence.rules
        if (forced := rules.forced(len(path) - 1)) is not None:
            return [(forced, 1.0)]
        banned, children = rules.banned(path), dict[int, float]()
        for token, prob in zip(ids, probs, strict=True):  # a token can be listed twice
            if token not in children and rules.allows(token, path, banned):
                children[token] = min(prob, MAX_CONFIDENCE)
        return list(children.items())[: None if self.branching else 1]

    def _push(
        self, parent: int, children: list[tuple[int, float]], path: list[int], rest: float, prob: float
    ) -> None:
        confidence = min(children[0][1] / rest, 1 if rest == 1 else MAX_CONFIDENCE)
        estimate = self.estimate
        path_prob = prob * (estimate.stats.prob(confidence) if estimate else confidence)
        if rest == 1 or estimate is None or path_prob > estimate.floor:
            heappush(self._frontier, FrontierNode(-path_prob, parent, confidence, children, path, rest, prob))

    def _take_likeliest(self) -> bool:
        """Return whether there was a token besides EOS, which takes no room since it is never verified."""
        while self._frontier:
            cost, parent, confidence, ((token, own), *others), path, rest, prob = heappop(self._frontier)
            self.draft.add(token, confidence, parent)
            if others and 0 < own < rest:
                self._push(parent, others, path, rest - own, prob + cost)
            if token not in self.final_tokens:
                self.path, self.prob, self.room = [*path, token], -cost, self.room - 1
                return True
        return False


def grow(builders: list[DraftBuilder], predict: Callable[[list[DraftBuilder]], Iterable[Prediction]]) -> None:
    """Grow drafts from a network that needs a run for each token. `predict` makes one run for all."""
    growing = [builder for builder in builders if builder.room]
    while growing:
        totals: dict[AcceptanceEstimate | None, float] = defaultdict(float)
        extended = []
        for builder, prediction in zip(growing, predict(growing), strict=True):
            builder.draft.runs += 1
            if builder.extend(*prediction):
                extended.append(builder)
                totals[builder.estimate] += builder.prob
        growing = [
            each for each in extended if not each.estimate or totals[each.estimate] >= each.estimate.threshold
        ]
    for builder in builders:
        if not math.isnan(builder.prob):
            builder.add_leaves()


def grow_in_engine(
    builders: list[DraftBuilder], rows: list[Row], starts: list[int], grower: DraftGrower
) -> list[list[int]]:
    """Grow the same drafts as `grow`, in one call. Return the tokens that each row's cache then holds.

    `starts` says how many of each path's tokens it holds before.
    """
    indices: dict[AcceptanceEstimate, int] = {}
    plans = []
    for builder, start in zip(builders, starts, strict=True):
        estimate, rules = builder.estimate, builder.sequence.rules
        index = indices.setdefault(estimate, len(indices)) if estimate else -1
        allowed = None if rules.is_free(len(builder.path) - 1, builder.room) else builder.allowed
        plans.append(
            DraftPlan(
                builder.path, start, builder.room, index, builder.branching, builder.final_tokens, allowed
            )
        )
    grown = grower(
        rows, plans, [Acceptance(each.stats.odds_factor, each.floor, each.threshold) for each in indices]
    )
    for builder, result in zip(builders, grown, strict=True):
        draft = builder.draft
        draft.tokens, draft.confidences, draft.parents, draft.runs, builder.prob, _ = result
    return [result.cached for result in grown]
