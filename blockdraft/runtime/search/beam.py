"""Beam search as in `transformers`. A pass scores the live hypotheses, which share one row of the cache."""

import math

from blockdraft.engines.rows import CACHED, Scores, Tree
from blockdraft.runtime.search.logits import LogitsReader
from blockdraft.runtime.search.sequence import Sequence, shared_length


class BeamSearch:
    """`sequence` holds the prefix that every result will have, so it can be streamed."""

    def __init__(self, sequence: Sequence, *, on_host: bool, renormalise: bool) -> None:
        self.sequence, self.hypotheses = sequence, [sequence]
        self._options, self._rules = sequence.options, sequence.rules
        self._width = int(sequence.options.num_beams)
        # However many of a hypothesis's best tokens end it, enough others are left to fill the beam.
        count = self._width + len(self._rules.eos_tokens)
        self._reader = LogitsReader(sequence, on_host=on_host, count=count, renormalise=renormalise)
        self._beam, self._parents = [sequence.fork()], [CACHED]  # Each parent is a hypothesis in the cache.
        self._finished: list[Sequence] = []  # These have their final scores, and the best is first.

    def expand(self, draft: Tree, max_width: int) -> Tree:
        """Beams are not drafted. Only a target prefix, which one hypothesis follows, is scored ahead."""
        tree = Tree([], [])
        for hypothesis, parent in zip(self._beam, self._parents, strict=True):
            self._rules.add_node(tree, hypothesis.tokens, parent)
        history = self._beam[0].tokens
        for token in self._rules.rest_of_prefix(len(history) - 1)[: max_width - 1]:
            history = [*history, token]
            self._rules.add_node(tree, history, len(tree.tokens) - 1)
        return self._reader.request(tree)

    def advance(self, scores: Scores) -> list[int]:
        self._reader.read(scores)
        first = len(scores.best_ids) - len(self._beam)  # The nodes before it lead through a target prefix.
        for node in range(first):
            self._step(node, drafted=True)
        parents = self._step(first, drafted=False)
        if self._is_over():
            self.hypotheses = self._finished[: self._options.num_hypotheses]
            self.sequence.finish_reason = self.hypotheses[0].finish_reason
            return [0]
        self._extend_shared_prefix()
        kept = list(dict.fromkeys(parents))
        self._parents = [CACHED - kept.index(node) for node in parents]
        return kept

    def _step(self, first: int, *, drafted: bool) -> list[int]:
        """Extend the beam, whose nodes start at `first`. Return the node that each new hypothesis follows."""
        beam, forced = dict(enumerate(self._beam, first)), self._rules.forced(self._beam[0].generated)
        candidates = []
        for node, hypothesis in beam.items():
            tokens, logprobs = self._reader.best(node) if forced is None else ([forced], [0.0])
            for token, logprob in zip(tokens, logprobs, strict=True):
                candidates.append((hypothesis.beam_score + logprob, node, token))
        candidates.sort(key=lambda candidate: -candidate[0])
        self._beam, parents = [], []
        for rank, (score, node, token) in enumerate(candidates):
            child = beam[node].fork()
            reported = self._reader.logprobs(node, [token])[0] if self._options.logprobs else None
            child.append(token, reported, drafted=drafted)
            if not child.finish_reason:
                child.beam_score = score
                self._beam.append(child)
                parents.append(node)
            elif rank < self._width:
                child.beam_score = self._normalised(score, child.generated)
                self._finished.append(child)
            if len(self._beam) == self._width:
                break
        self._finished = sorted(self._finished, key=lambda result: -result.beam_score)[: self._width]
        return parents

    def _is_over(self) -> bool:
        if not self._beam:
            return True
        if len(self._finished) < self._width:
            return False
        stopping, best = self._options.early_stopping, self._beam[0]
        length = best.generated
        if stopping == "never" and (self._options.length_penalty or 0) > 0:
            length = self._rules.max_new_tokens
        return (
            stopping not in (False, "never")
            or self._normalised(best.beam_score, length) <= self._finished[-1].beam_score
        )

    def _normalised(self, score: float, generated: int) -> float:
        """A target prefix counts for neither the score nor the length."""
        length = max(generated - len(self._rules.prefix), 1)
        return score / math.pow(length, self._options.length_penalty or 0)

    def _extend_shared_prefix(self) -> None:
        outputs = [each.tokens for each in self._beam + self._finished[: self._options.num_hypotheses]]
        best = self._beam[0]
        for index in range(self.sequence.generated, shared_length(min(outputs), max(outputs)) - 1):
            logprob = best.logprobs[index] if best.logprobs else None
            self.sequence.append(best.tokens[index + 1], logprob, drafted=best.drafted[index])
