"""Greedy decoding, and its relaxation by the paper's Spec-Verification."""

from blockdraft.engines.rows import Scores, Tree
from blockdraft.runtime.search.logits import LogitsReader
from blockdraft.runtime.search.sequence import Sequence


class GreedySearch:
    """Accepts a drafted token among the `beta` best whose logit is within `tau` of the best."""

    def __init__(self, sequence: Sequence, *, on_host: bool = False) -> None:
        self.sequence, self.hypotheses, self._tree = sequence, [sequence], Tree([], [])
        self._reader = LogitsReader(sequence, on_host=on_host)

    def expand(self, draft: Tree, max_width: int) -> Tree:
        sequence = self.sequence
        if forced := sequence.rules.rest_of_prefix(sequence.generated):
            draft = Tree.chain([sequence.tokens[-1], *forced[: max_width - 1]])
        self._tree = sequence.rules.truncate_to_allowed(draft, sequence.tokens)
        return self._reader.request(self._tree)

    def advance(self, scores: Scores) -> list[int]:
        """Follow accepted tokens down from the root, then add the verifier's own token."""
        sequence, tree, node = self.sequence, self._tree, 0
        self._reader.read(scores)
        accepted = None
        for child, parent in enumerate(tree.parents):
            if parent == node and tree.tokens[child] in (accepted := accepted or self._choices(node)):
                self._append(node, tree.tokens[child], drafted=True)
                node, accepted = child, None
                if sequence.finish_reason:
                    return [node]
        self._append(node, (accepted or self._choices(node))[0], drafted=False)
        # A rejected child stood where the new token stands, so what follows it may follow that too.
        lookahead = tree.parents.index(node) if node in tree.parents else node
        sequence.next_candidates = scores.best_ids[lookahead, :2].tolist()
        return [node]

    def _choices(self, node: int) -> list[int]:
        forced = self.sequence.rules.forced(self.sequence.generated)
        return self._acceptable(node) if forced is None else [forced]

    def _acceptable(self, node: int) -> list[int]:
        """Return the tokens that may follow the node, the verifier's own first."""
        if (options := self.sequence.options).beta == 1:
            return [self._reader.top(node)]
        tokens, logits = self._reader.best(node)
        pairs = zip(tokens[: options.beta], logits, strict=False)
        return [token for token, logit in pairs if logits[0] - logit <= options.tau] or tokens[:1]

    def _append(self, node: int, token: int, *, drafted: bool) -> None:
        logprob = self._reader.logprobs(node, [token])[0] if self.sequence.options.logprobs else None
        if self.sequence.alignment is not None:
            assert self._reader.scores.alignment is not None
            self.sequence.alignment.append(self._reader.scores.alignment[node])
        self.sequence.append(token, logprob, drafted=drafted)
