"""Several drafters' chains for one sequence, merged into a tree of candidates."""

from itertools import product
from typing import NamedTuple

from blockdraft.runtime.model.tree import CACHED, Tree
from blockdraft.runtime.search.sequence import Sequence


class Chain(NamedTuple):
    tokens: list[int]
    probs: list[float]  # for each token, that it and all before it will be accepted


class Candidates:
    """The root is the sequence's last token, and the likeliest chain follows it."""

    def __init__(self, sequence: Sequence, chains: list[Chain], *, branching: bool) -> None:
        self._tree, self._probs = Tree.chain(sequence.tokens[-1:]), [1.0]
        chains = [chain for chain in chains if chain.tokens]
        _share_agreement(chains)
        for chain in sorted(chains, key=lambda chain: -sum(chain.probs))[: None if branching else 1]:
            self._add(chain, sequence.rules.eos_tokens)
        self.probs = sorted(self._probs[1:], reverse=True)  # of the drafted tokens

    def best(self, count: int) -> Tree:
        """The root and the `count` likeliest tokens, which form a tree: no node outranks its parent."""
        if count >= len(self.probs):
            return self._tree
        nodes = sorted(sorted(range(len(self._probs)), key=lambda node: -self._probs[node])[: count + 1])
        parents = [nodes.index(self._tree.parents[node]) for node in nodes[1:]]
        return Tree([self._tree.tokens[node] for node in nodes], [CACHED, *parents])

    def _add(self, chain: Chain, eos_tokens: tuple[int, ...]) -> None:
        tree, probs, node, discount = self._tree, self._probs, 0, 1.0
        for token, prob in zip(*chain, strict=True):
            if token in eos_tokens:  # it gains nothing: the verifier adds its own token there anyway
                return
            children = [child for child, parent in enumerate(tree.parents) if parent == node]
            if same := [child for child in children if tree.tokens[child] == token]:
                node = same[0]
                continue
            if children and probs[node]:  # Bayes' rule, given that the drafters disagree
                theirs, ours = sum(probs[child] for child in children) / probs[node], prob / probs[node]
                discount = max(1 - theirs, 0) / max(1 - theirs * ours, 1e-9)
            tree.tokens.append(token)
            tree.parents.append(node)
            probs.append(min(prob * discount, probs[node]))
            node = len(probs) - 1


def _share_agreement(chains: list[Chain]) -> None:
    """While two chains agree, both get the higher of their probabilities."""
    for (tokens, probs), other in product(chains, chains) if len(chains) > 1 else ():
        for index, (token, theirs, their_prob) in enumerate(zip(tokens, *other, strict=False)):
            if token != theirs:
                break
            if their_prob > probs[index] > 0:
                probs[index:] = [prob * their_prob / probs[index] for prob in probs[index:]]
