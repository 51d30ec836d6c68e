"""Several drafters' drafts for one sequence, merged into a tree of candidates."""

from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count

from blockdraft.engines.rows import CACHED, Tree
from blockdraft.runtime.drafting.draft import Draft
from blockdraft.runtime.search.sequence import Sequence

Proposal = tuple[Draft, list[float]]  # The list holds each token's path probability.


@dataclass(slots=True, eq=False)
class _Node:
    token: int
    prob: float  # It is accepted with this probability if its parent is.
    children: dict[int, "_Node"] = field(default_factory=dict)


class Candidates:
    """The root is the sequence's last token. A token with a path probability of 0 is left out."""

    def __init__(self, sequence: Sequence, proposals: list[Proposal], *, branching: bool) -> None:
        self._root, self._branching = _Node(sequence.tokens[-1], 1.0), branching
        for proposal in sorted(proposals, key=lambda proposal: -sum(proposal[1])):
            self._add(*proposal)
        self._ranks: dict[_Node, int] = {}
        self.probs: list[float] = []  # These are the drafted tokens' path probabilities, descending.
        order, frontier = count(), [(-1.0, 0, self._root)]
        while frontier:
            cost, _, node = heappop(frontier)
            self._ranks[node] = len(self.probs)
            self.probs.append(-cost)
            for token, child in node.children.items():
                if token not in sequence.rules.eos_tokens:  # the verifier adds its own token there anyway
                    heappush(frontier, (cost * child.prob, next(order), child))
        del self.probs[0]

    def best(self, limit: int) -> Tree:
        """Return the root and the `limit` likeliest tokens, depth first, so the likeliest chain leads."""
        tree, ranks, stack = Tree([], []), self._ranks, [(self._root, CACHED)]
        while stack:
            node, parent = stack.pop()
            chosen = [child for child in node.children.values() if ranks.get(child, limit + 1) <= limit]
            stack += [(child, len(tree.tokens)) for child in sorted(chosen, key=ranks.__getitem__)[::-1]]
            tree.tokens.append(node.token)
            tree.parents.append(parent)
        return tree

    def _add(self, draft: Draft, path_probs: list[float]) -> None:
        nodes: list[_Node | None] = [None] * len(draft.tokens) + [self._root]  # indexed as `draft.parents` is
        probs, own = [*path_probs, 1.0], set[_Node]()
        for index, (token, parent) in enumerate(zip(draft.tokens, draft.parents, strict=True)):
            if (above := nodes[parent]) is None or not probs[index]:
                continue
            prob, siblings = min(probs[index] / probs[parent], 1), above.children
            if (node := siblings.get(token)) is None:
                if siblings and not self._branching:
                    continue
                theirs = sum(other.prob for other in siblings.values() if other not in own) if siblings else 0
                # Bayes' rule, given that the drafters disagree.
                node = siblings[token] = _Node(
                    token, prob * max(1 - theirs, 0) / max(1 - theirs * prob, 1e-9)
                )
            elif prob > node.prob:  # where they agree, the surer one counts
                for other in siblings.values():
                    other.prob *= (1 - prob) / (1 - node.prob)
                node.prob = prob
            own.add(node)
            nodes[index] = node
