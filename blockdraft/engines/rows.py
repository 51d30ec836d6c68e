"""A source in an engine's cache, the tree of tokens that a pass scores for it, and the scores."""

import math
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from blockdraft.bundle.manifest import Manifest

CACHED = -1  # As a parent, this is the first hypothesis in the cache. The second is -2, and so on.


class Features(Protocol):
    """A vector for each position of a source, [length, width], on the host or on the engine's device."""

    @property
    def shape(self) -> tuple[int, ...]: ...


class Source(NamedTuple):
    """What an encoder reads: ids, features or both. A drafter's features may be the verifier's states."""

    length: int
    ids: list[int]
    features: Features | None = None
    # With this, an engine may leave its encoding here for the next request. No two may run at once.
    encodings: dict[object, Any] | None = None

    @classmethod
    def of_ids(cls, ids: list[int]) -> "Source":
        return cls(len(ids), ids)

    @classmethod
    def of_probe(cls, ids: list[int], manifest: Manifest) -> "Source":
        """Return a source for a self-test. A model of speech gets a pattern of features from the ids."""
        if not manifest.speech:
            return cls.of_ids(ids)
        length = manifest.model.max_source_tokens
        frames, bins = np.ogrid[: 2 * length, : manifest.speech.mel_bins]
        pattern = np.sin(frames / (3 + sum(ids))) * np.cos(bins / 4 + 3 * np.sin(frames / 17)) - bins / 200
        return cls(length, [], pattern.astype(np.float32).reshape(length, -1))


class Ranges(NamedTuple):
    """The tokens that may follow a node. `ALLOWED_RANGES` in `bundle/contract.py` has the rule."""

    start: int
    stop: int
    timestamp_start: int = 0
    timestamp_stop: int = 0

    def allow(self, token: int) -> bool:
        return self.start <= token < self.stop or self.timestamp_start <= token < self.timestamp_stop


class Head(NamedTuple):
    """What a pass returns. On the CPU, the rest is not computed."""

    candidates: int | None = None  # The default is the manifest's count.
    logprobs: bool = False  # This asks for the log-sum-exp, and for the logits of `Tree.named`.
    hidden_states: bool = False
    logits: bool = False
    alignment: bool = False

    def covering(self, others: set["Head"], default_candidates: int) -> "Head":
        """Return the smallest head that gives all that this one and the others ask for."""
        counts, *wanted = zip(self, *others, strict=True)
        most = max(count or 0 for count in counts)
        candidates = most if self.candidates or most > default_candidates else None
        return Head(candidates, *map(any, wanted))


DEFAULT_HEAD = Head()


class Scores(NamedTuple):
    """Arrays [nodes, n], about the token that follows each node. `bundle/contract.py` describes them."""

    best_ids: NDArray[np.int64]
    best_scores: NDArray[np.float32]
    log_sum_exp: NDArray[np.float32] | None = None
    named_logits: NDArray[np.float32] | None = None
    hidden_states: NDArray[np.float32] | None = None
    logits: NDArray[np.float32] | None = None
    alignment: NDArray[np.float32] | None = None


@dataclass
class Tree:
    """Each node sees only its ancestors. Parents come before their children.

    Put the likeliest chain first: if it is accepted, its tokens already lie where they belong.
    """

    tokens: list[int]
    parents: list[int]
    # Each of these three has a list of token ids for every node, or no lists at all.
    banned: list[list[int]] = field(default_factory=list)
    penalised: list[list[int]] = field(default_factory=list)
    named: list[list[int]] = field(default_factory=list)  # The pass returns these tokens' logits.
    head: Head = DEFAULT_HEAD  # This is the least that the row needs.
    biases: list[list[tuple[int, float]]] = field(default_factory=list)  # The host adds these to the logits.
    ranges: list[Ranges] = field(default_factory=list)  # Without one for each node, any token may follow.

    @classmethod
    def chain(cls, tokens: list[int]) -> "Tree":
        return cls(tokens, list(range(CACHED, len(tokens) - 1)))


@dataclass(eq=False)
class Row:
    """One source in an engine's cache. A *path* is a bit mask of the slots of a node and its ancestors."""

    source: Source
    cache: Any = None  # Only the engine that encoded the row knows what this holds.
    length: int = 0  # The next tree is written after this many slots.
    max_length: float = math.inf  # A cache that cannot grow sets this, leaving room for one more tree.
    overflowed: bool = False  # A pass gave it scores that are not finite.
    _cached: list[int] = field(default_factory=lambda: [0])  # Each hypothesis has a path.
    _paths: list[int] = field(default_factory=list)  # These are the last tree's, indexed as its parents are.

    def place(self, tree: Tree) -> list[int]:
        """Give the tree's nodes the next free slots, and return the path of each."""
        paths = self._paths = [0] * len(tree.tokens) + self._cached[::-1]
        for node, parent in enumerate(tree.parents):
            paths[node] = paths[parent] | 1 << (self.length + node)
        return paths[: len(tree.tokens)]

    def keep(self, nodes: list[int]) -> dict[int, int]:
        """Make these nodes of the last tree the cached hypotheses. Return the slots to move, and where to.

        Dead slots at the end are overwritten by the next tree, and those between live ones stay masked until
        they outnumber them or pass `max_length`. A lone hypothesis has no gaps.
        """
        self._cached = [self._paths[node] for node in nodes]
        live = reduce(or_, self._cached)
        self.length = live.bit_length()
        allowed_gaps = live.bit_count() if len(nodes) > 1 else 0
        if self.length <= self.max_length and self.length - live.bit_count() <= allowed_gaps:
            return {}
        slots = [slot for slot in range(self.length) if live >> slot & 1]
        self.length = len(slots)
        self._cached = [
            sum((path >> old & 1) << new for new, old in enumerate(slots)) for path in self._cached
        ]
        return {old: new for new, old in enumerate(slots) if old != new}
