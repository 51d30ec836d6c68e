"""The checkpoint's generation rules, worked out on the host for every node of a tree.

A rule depends only on the tokens before a position, and a draft supplies those in advance.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import TypeVar

from blockdraft.bundle.manifest import Model, Rules
from blockdraft.engines.rows import CACHED, Ranges, Tree
from blockdraft.results import FinishReason

Entry = TypeVar("Entry")
Guide = Callable[[list[int]], list[tuple[int, float]]]  # It maps the tokens so far to biases for the next.
Grammar = Callable[[list[int]], Ranges]  # It maps the tokens that follow the prefix to those allowed next.


class RuleBook:
    """The rules of one source. A `history` is the decoder's start token and all that followed it."""

    def __init__(
        self,
        rules: Rules,
        source_ids: list[int],
        model: Model,
        prefix: tuple[int, ...] = (),
        guide: Guide | None = None,
        grammar: Grammar | None = None,
    ) -> None:
        """The output starts with `prefix`."""
        assert rules.start_token is not None
        self.start_token = rules.start_token
        self.prefix, self.repetition_penalty = prefix, rules.repetition_penalty
        self._rules, self._vocabulary, self.eos_tokens = rules, model.target_vocabulary, rules.eos_tokens
        self.max_new_tokens = min(rules.max_new_tokens, model.decoder_positions or rules.max_new_tokens)
        self.is_cut_short = self.max_new_tokens < rules.max_new_tokens  # by the position table
        size = rules.no_source_ngram
        ngrams = (
            [tuple(source_ids[at : at + size]) for at in range(len(source_ids) - size + 1)] if size else []
        )
        tables = _shared_table(rules.banned_phrases), _table(ngrams)
        self._phrases = [table for table in tables if table]
        self._biases: dict[int, dict[tuple[int, ...], list[tuple[int, float]]]] = {}  # keyed alike
        for phrase, bias in rules.sequence_bias or ():
            self._biases.setdefault(len(phrase) - 1, {}).setdefault(phrase[:-1], []).append(
                (phrase[-1], bias)
            )
        self._guide, self._has_biases = guide, bool(guide or self._biases)
        self.source_penalty = 1 / (rules.encoder_repetition_penalty or 1)
        has_bans = self._phrases or rules.suppressed or rules.no_repeat_ngram or self.repetition_penalty != 1
        self._grammar, has_bans = grammar, has_bans or self._has_biases or bool(grammar)
        at_start = bool(rules.suppressed_at_start) + (rules.forced_bos is not None)
        first = self.max_new_tokens if has_bans else max(len(prefix) + at_start, rules.min_new_tokens)
        self._free = range(first, self.max_new_tokens - (rules.forced_eos is not None))

    def is_free(self, generated: int, count: int = 1) -> bool:
        """Return whether no rule acts on the `count` tokens that follow `generated` tokens."""
        return self._free.start <= generated and generated + count <= self._free.stop

    def forced(self, generated: int) -> int | None:
        """Return the only token that may follow `generated` tokens, if any. It overrides every ban."""
        if generated < len(self.prefix):
            return self.prefix[generated]
        if generated == self._rules.max_new_tokens - 1 and self._rules.forced_eos is not None:
            return self._rules.forced_eos
        return self._rules.forced_bos if generated == 0 else None

    def rest_of_prefix(self, generated: int) -> tuple[int, ...]:
        """Return the prefix's tokens that have yet to enter the cache. An output's last token never does."""
        return self.prefix[generated : self.max_new_tokens - 1]

    def finish_reason(self, token: int, generated: int) -> FinishReason | None:
        """Return why an output ends, if it does, when its token number `generated` is this one."""
        if token in self.eos_tokens and generated > len(self.prefix):
            return "stop" if self.forced(generated - 1) is None else "length"
        if generated < self.max_new_tokens:
            return None
        return "stop" if token in self.eos_tokens else "length"  # the first is a target that is being scored

    def banned(self, history: list[int]) -> list[int]:
        rules, generated = self._rules, len(history) - 1
        if generated < len(self.prefix):
            return []
        banned = list(rules.suppressed)
        if generated < rules.min_new_tokens:
            banned += rules.eos_tokens
        if generated == (len(self.prefix) or int(rules.forced_bos is not None)):
            banned += rules.suppressed_at_start
        for table in self._phrases:
            banned += _following(table, history)
        if rules.no_repeat_ngram > 0:
            banned += _repeats(history, rules.no_repeat_ngram)
        return banned

    def ranges(self, history: list[int]) -> Ranges:
        if self._grammar is None or len(history) <= len(self.prefix):
            return Ranges(0, self._vocabulary)
        return self._grammar(history[1 + len(self.prefix) :])

    def allows(self, token: int, history: list[int], banned: list[int]) -> bool:
        if (forced := self.forced(len(history) - 1)) is not None:
            return token == forced
        is_in_range = self.ranges(history).allow(token) if self._grammar else 0 <= token < self._vocabulary
        return is_in_range and token not in banned

    def add_node(self, tree: Tree, history: list[int], parent: int) -> None:
        """Add a node for the last token of `history`, with its rule lists."""
        tree.tokens.append(history[-1])
        tree.parents.append(parent)
        tree.banned.append(self.banned(history))
        tree.named.append([] if (forced := self.forced(len(history) - 1)) is None else [forced])
        if self.repetition_penalty != 1:
            tree.penalised.append(list(set(history)))
        if self._grammar:
            tree.ranges.append(self.ranges(history))
        if self._has_biases:
            tree.biases.append(
                _following(self._biases, history) + (self._guide(history) if self._guide else [])
            )

    def truncate_to_allowed(self, draft: Tree, history: list[int]) -> Tree:
        """Drop forbidden tokens and their descendants, and add rule lists. `history` ends at the root."""
        tokens = draft.tokens
        if self.is_free(len(history) - 1, len(tokens)) and 0 <= min(tokens) <= max(tokens) < self._vocabulary:
            return Tree(tokens, draft.parents, banned=[[]] * len(tokens), named=[[]] * len(tokens))
        self.add_node(tree := Tree([], []), history, CACHED)
        histories, kept = [history], {0: 0}  # from the draft's nodes to the tree's
        for node, token in enumerate(tokens[1:], 1):
            parent = kept.get(draft.parents[node])
            if parent is not None and self.allows(token, histories[parent], tree.banned[parent]):
                kept[node] = len(histories)
                histories.append([*histories[parent], token])
                self.add_node(tree, histories[-1], parent)
        return tree


def _table(phrases: Iterable[tuple[int, ...]]) -> dict[int, dict[tuple[int, ...], list[int]]]:
    """For each length of context, list the tokens that may not follow each context."""
    table: dict[int, dict[tuple[int, ...], list[int]]] = {}
    for phrase in phrases:
        table.setdefault(len(phrase) - 1, {}).setdefault(phrase[:-1], []).append(phrase[-1])
    return table


_shared_table = lru_cache(8)(_table)  # All of a call's sources have the same bans, which can be large.


def _following(table: Mapping[int, Mapping[tuple[int, ...], list[Entry]]], history: list[int]) -> list[Entry]:
    """Return the entries for each context that `history` ends with."""
    return [
        entry
        for length, entries in table.items()
        if length <= len(history)
        for entry in entries.get(tuple(history[len(history) - length :]), ())
    ]


def _repeats(history: list[int], size: int) -> list[int]:
    """Return the tokens that would complete an n-gram which `history` already holds."""
    if size == 1:
        return history
    context, last = history[1 - size :], history[-1]
    return [
        history[end]
        for end in range(size - 1, len(history))
        if history[end - 1] == last and history[end - size + 1 : end] == context
    ]
