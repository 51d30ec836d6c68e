"""Greedy decoding, and its relaxation by the paper's Spec-Verification."""

from blockdraft.runtime.model.tree import Tree
from blockdraft.runtime.model.verifier import Scores
from blockdraft.runtime.results import FinishReason
from blockdraft.runtime.search.sequence import Sequence


class GreedySearch:
    """Accepts a drafted token among the `beta` best whose logit is within `tau` of the best."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequence, self._tree = sequence, Tree([], [])
        self.finish_reason: FinishReason | None = None

    def expand(self, draft: Tree) -> Tree:
        self._tree = self.sequence.rules.truncate_to_allowed(draft, self.sequence.tokens)
        return self._tree

    def advance(self, scores: Scores) -> list[int]:
        """Follow accepted tokens down from the root, then add the verifier's own token."""
        sequence, tree, node = self.sequence, self._tree, 0
        for child, parent in enumerate(tree.parents):
            if parent == node and self._accepts(tree.tokens[child], scores, node):
                node = child
                self._append(tree.tokens[child], drafted=True)
                if self.finish_reason:
                    return [node]
        forced = sequence.rules.forced(sequence.generated)
        self._append(int(scores.best_ids[node, 0]) if forced is None else forced, drafted=False)
        # A rejected child stood where the new token stands, so what follows it may follow that too.
        lookahead = tree.parents.index(node) if node in tree.parents else node
        sequence.next_candidates = scores.best_ids[lookahead, :2].tolist()
        return [node]

    def _accepts(self, token: int, scores: Scores, parent: int) -> bool:
        sequence = self.sequence
        if sequence.rules.forced(sequence.generated) is not None:  # `expand` left no other token here
            return True
        if token not in (best := scores.best_ids[parent, : sequence.options.beta].tolist()):
            return False
        logits = scores.best_scores[parent]
        return float(logits[0]) - float(logits[best.index(token)]) <= sequence.options.tau

    def _append(self, token: int, *, drafted: bool) -> None:
        sequence, rules = self.sequence, self.sequence.rules
        sequence.drafted.append(drafted)
        sequence.tokens.append(token)
        if token in rules.eos_tokens:
            self.finish_reason = "stop" if rules.forced(sequence.generated - 1) is None else "length"
        elif sequence.generated == rules.max_new_tokens:
            self.finish_reason = "length"
