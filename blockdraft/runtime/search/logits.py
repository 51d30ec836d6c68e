"""What a search asks of the verifier's head, and how it reads the answer under the rules."""

import numpy as np
from numpy.typing import NDArray

from blockdraft.engines.rows import Head, Ranges, Scores, Tree
from blockdraft.results import TokenLogprob
from blockdraft.runtime.search.sequence import Sequence

_BANNED_BELOW = -1e8  # the graph gives a banned token a huge finite score


class LogitsReader:
    """The graph applies the rules, unless the search is `on_host`. Then all logits are fetched instead."""

    def __init__(
        self, sequence: Sequence, *, on_host: bool, count: int = 0, renormalise: bool = False
    ) -> None:
        """A search reads the `count` best. Beams read log-probabilities, and the rules act on those."""
        self._options, self._rules, self._source_ids = sequence.options, sequence.rules, sequence.source_ids
        self._on_host, self._renormalise = on_host, renormalise
        self._count = max(count, self._options.beta, self._options.top_logprobs)
        self._head = Head(
            candidates=None if on_host else self._count,
            logprobs=self._options.uses_beams or self._options.logprobs,
            logits=on_host,
            alignment=sequence.alignment is not None,
        )
        self._tree = Tree([], [])
        self._top: list[int] = []
        self.scores: Scores  # These are that tree's.

    def request(self, tree: Tree) -> Tree:
        """Return the tree for the verifier. It keeps its rule lists unless the host applies them."""
        self._tree, tree.head = tree, self._head
        return Tree(tree.tokens, tree.parents, named=tree.named, head=self._head) if self._on_host else tree

    def read(self, scores: Scores) -> None:
        self.scores, self._top = scores, scores.best_ids[:, 0].tolist()

    def top(self, node: int) -> int:
        """Return the best allowed token."""
        return self.best(node)[0][0] if self._on_host else self._top[node]

    def best(self, node: int) -> tuple[list[int], list[float]]:
        """Return the allowed tokens and their scores after the rules, descending."""
        if self._on_host:
            row = self.after_rules(node)
            ids = np.argpartition(-row, min(self._count, len(row)) - 1)[: self._count]
            ids = ids[np.argsort(-row[ids], kind="stable")]
            tokens, values = ids.tolist(), row[ids].tolist()
        else:
            tokens = self.scores.best_ids[node, : self._count].tolist()
            values = (self.scores.best_scores[node, : self._count] - self._offset(node)).tolist()
        allowed = max(1, sum(value > _BANNED_BELOW for value in values))
        return tokens[:allowed], values[:allowed]

    def after_rules(self, node: int) -> NDArray[np.float32]:
        """Return every token's score after the rules, [vocabulary]."""
        row = self._logits(node) - np.float32(self._offset(node))
        for token, bias in self._tree.biases[node] if self._tree.biases else ():
            row[token : token + 1] += bias
        if self._rules.source_penalty != 1:
            _penalise(
                row, [token for token in self._source_ids if token < len(row)], self._rules.source_penalty
            )
        if self._tree.penalised:
            _penalise(row, self._tree.penalised[node], self._rules.repetition_penalty)
        row[[token for token in self._tree.banned[node] if token < len(row)]] = -np.inf
        if self._tree.ranges:
            _keep_within(row, self._tree.ranges[node])
        if self._renormalise:
            row -= (peak := row.max()) + np.log(np.exp(row - peak).sum())
        return row

    def logprobs(self, node: int, tokens: list[int]) -> list[TokenLogprob]:
        """Return the model's own, before any rule. Each token is forced, or was read from this node."""
        scores = self.scores
        assert scores.log_sum_exp is not None
        assert scores.named_logits is not None
        total = float(scores.log_sum_exp[node, 0])
        best = dict(
            zip(scores.best_ids[node].tolist(), (scores.best_scores[node] - total).tolist(), strict=True)
        )
        top = {
            token: value
            for token, value in list(best.items())[: self._options.top_logprobs]
            if value > _BANNED_BELOW
        }
        if self._on_host:
            values = self._logits(node)[tokens] - total
            best = dict(zip(tokens, values.tolist(), strict=True))
        best.update(dict.fromkeys(self._tree.named[node], float(scores.named_logits[node, 0]) - total))
        return [TokenLogprob(token, best[token], top) for token in tokens]

    def _logits(self, node: int) -> NDArray[np.float32]:
        assert self.scores.logits is not None
        row: NDArray[np.float32] = self.scores.logits[node]
        # In INT8 the candidates' logits are finer than the rest.
        is_real = self.scores.best_ids[node] < len(row)
        row[self.scores.best_ids[node, is_real]] = self.scores.best_scores[node, is_real]
        return row

    def _offset(self, node: int) -> float:
        total = self.scores.log_sum_exp
        return float(total[node, 0]) if total is not None and self._options.uses_beams else 0.0


def _keep_within(row: NDArray[np.float32], ranges: Ranges) -> None:
    tokens, timestamps = slice(*ranges[:2]), slice(*ranges[2:])
    is_banned = np.ones(len(row), bool)
    is_banned[tokens] = np.logaddexp.reduce(row[timestamps], dtype=float) > row[tokens].max(initial=-np.inf)
    is_banned[timestamps] = False
    row[is_banned] = -np.inf


def _penalise(row: NDArray[np.float32], ids: list[int], penalty: float) -> None:
    row[ids] = np.where(row[ids] < 0, row[ids] * penalty, row[ids] / penalty)
