"""What the runtime needs from an engine: encode, score, keep and remove, on a cache of the engine's own."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from blockdraft.bundle import contract
from blockdraft.bundle.manifest import Model
from blockdraft.engines.costs import Roofline
from blockdraft.engines.drafts import Acceptance, DraftPlan, GrownDraft, SelfDrafter
from blockdraft.engines.rows import DEFAULT_HEAD, Features, Head, Ranges, Row, Scores, Tree

UNLIMITED = sys.maxsize

_MAX_LOGITS = 1 << 25  # A pass on the CPU computes at most this many, which bounds its memory.
_WIDTH_IN_ANY_BATCH = 64

Arrays = Mapping[str, NDArray[Any]]


class Graph(Protocol):
    """An encoder or a decoder, with the tensors that `bundle/contract.py` describes."""

    inputs: dict[str, contract.Tensor]
    outputs: dict[str, contract.Tensor]


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """All that the layers above may know about an engine. The defaults suit a cache that grows."""

    roofline: Roofline
    max_source_tokens: int
    source_bytes: Callable[[int], int]  # Estimates the host memory for a source of a given length.
    max_rows: int = UNLIMITED
    max_width: int = UNLIMITED  # The most tokens that one row may have in a pass.
    max_new_tokens: int = UNLIMITED
    max_candidates: int = UNLIMITED
    takes_any_bans: bool = True  # If not, a pass has room for the checkpoint's own bans alone.
    encodes_concurrently: bool = True  # Other threads may encode while a pass runs.
    exact_on_branches: bool = True  # A token gets the same scores on a side branch as in a chain.
    skips_padding: bool = False  # A narrow row costs less than the widest row of its pass.
    grows_drafts: bool = False  # `grow` is implemented.
    runs_chains: bool = False  # `run_chain` is implemented.
    survives_fork: bool = False


class Blocks(NamedTuple):
    """The tokens of one decoder run. Each row's block is written to its cache from its start slot on."""

    rows: Sequence[Row]
    tokens: list[list[int]]
    starts: list[int]
    paths: list[list[int]] | None = None  # The verifier takes a path for each token; see `Row`.


class Engine(ABC):
    """An encoder, a decoder and the KV cache between them: a verifier, or a drafter."""

    capabilities: Capabilities
    _min_width = 1

    def __init__(self, encoder: Graph, decoder: Graph, model: Model) -> None:
        self.encoder, self.decoder, self.model = encoder, decoder, model

    def encode(self, rows: Sequence[Row]) -> list[Features | None]:
        """Give each new row a cache. Return the encoder's states, which are valid until the next call."""
        new = [row for row in rows if self.encoder not in (row.source.encodings or ())]
        states = dict(zip(new, self._encode(new), strict=True))
        for row in rows:
            if (kept := row.source.encodings) is not None:
                row.cache, states[row] = kept.setdefault(self.encoder, (row.cache, states.get(row)))
        return [states[row] for row in rows]

    def score(self, trees: Mapping[Row, Tree], head: Head = DEFAULT_HEAD) -> dict[Row, Scores]:
        """Run one pass over a tree for each row. Unless `keep` follows, the next pass overwrites it."""
        rows = self.rows_to_run(list(trees))
        batch = [trees[row] for row in rows]
        width = max(self._min_width, *(len(tree.tokens) for tree in batch))
        inputs, outputs = self._head_arrays(batch, width, head)
        paths = [row.place(tree) for row, tree in zip(rows, batch, strict=True)]
        blocks = Blocks(rows, [tree.tokens for tree in batch], [row.length for row in rows], paths)
        self.run(blocks, inputs, outputs)
        self._note_overflows(rows, outputs[contract.BEST_SCORES])
        return {
            row: Scores(**{name: array[index, : len(tree.tokens)] for name, array in outputs.items()})
            for index, (row, tree) in enumerate(zip(rows, batch, strict=True))
        }

    def keep(self, row: Row, nodes: list[int]) -> None:
        """Keep these nodes of the last pass in the cache, with their ancestors, and free the rest."""
        if moves := row.keep(nodes):
            self._move_slots(row, moves)

    def remove(self, row: Row) -> None:
        """Free the row's cache."""
        row.cache = None

    def reset(self) -> None:  # noqa: B027
        """Forget all rows, in whatever state a failure has left them."""

    def max_width(self, rows: int) -> int:
        """Return the most tokens that a tree may have in a pass over this many rows."""
        return max(_WIDTH_IN_ANY_BATCH, _MAX_LOGITS // self.model.target_vocabulary // rows)

    def rows_to_run(self, wanted: list[Row]) -> list[Row]:
        """Return the rows that a run must cover so as to include `wanted`, in the order that it needs."""
        return wanted

    @abstractmethod
    def run(self, blocks: Blocks, inputs: Arrays, outputs: Arrays) -> None:
        """Run the decoder and fill `outputs`. The arrays of both have a first axis of rows."""

    def run_chain(
        self, blocks: Blocks, inputs: Arrays, steps: int
    ) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Run a step drafter several times, and feed each step the best token of the step before.

        Return the best ids and their probabilities, [steps, rows, candidates], valid until the next run.
        """
        raise NotImplementedError

    def grow(
        self, rows: list[Row], plans: list[DraftPlan], acceptances: list[Acceptance], *, roughly: bool = False
    ) -> list[GrownDraft]:
        """Grow a step drafter's whole draft for each row. It is quicker `roughly`, with INT8 weights."""
        raise NotImplementedError

    def self_drafter(self) -> SelfDrafter | None:
        """Return the verifier as its own drafter, if this engine has that."""
        return None

    def in_int8(self) -> "Engine":
        """Return the same model with INT8 weights, if this engine can run that on its own rows."""
        return self

    def close(self) -> None:  # noqa: B027
        """End whatever it does in the background."""

    def to_host(self, states: Features | None) -> NDArray[np.float32]:
        """Return states that `encode` has just returned, as an array."""
        return np.asarray(states)

    def _encode(self, rows: list[Row]) -> list[Features | None]:
        """Do the work of `encode`, if each row owns its cache. Otherwise, override `encode`."""
        raise NotImplementedError

    @abstractmethod
    def _move_slots(self, row: Row, moves: dict[int, int]) -> None:
        """Copy self-attention entries to lower slots, in ascending order."""

    def _note_overflows(self, rows: list[Row], scores: NDArray[np.float32]) -> None:
        for row, is_finite in zip(rows, np.asarray(np.isfinite(scores).all((1, 2))), strict=True):
            row.overflowed |= not is_finite

    def _rule_lists(self, batch: list[Tree], width: int) -> dict[str, NDArray[np.int64]]:
        vocabulary = self.model.target_vocabulary
        inputs = {contract.BANNED: _id_lists([tree.banned for tree in batch], width, vocabulary)}
        if contract.PENALISED in self.decoder.inputs:
            inputs[contract.PENALISED] = _id_lists([tree.penalised for tree in batch], width, vocabulary)
        return inputs

    def _head_arrays(self, batch: list[Tree], width: int, head: Head) -> tuple[Arrays, Arrays]:
        """Return the rule lists of a pass and room for its outputs, all [rows, width, n]."""
        head = head.covering({tree.head for tree in batch}, self.model.candidates)
        decoder, inputs = self.decoder, self._rule_lists(batch, width)
        if contract.ALLOWED_RANGES in decoder.inputs:
            anything = Ranges(0, self.model.target_vocabulary)
            ranges = [tree.ranges + [anything] * (width - len(tree.ranges)) for tree in batch]
            inputs[contract.ALLOWED_RANGES] = np.array(ranges, np.int64)
        candidates = head.candidates or self.model.candidates
        columns = {contract.BEST_IDS: candidates, contract.BEST_SCORES: candidates}
        if head.logprobs:
            inputs[contract.NAMED_IDS] = named = _id_lists([tree.named for tree in batch], width, 0)
            columns |= {contract.LOG_SUM_EXP: 1, contract.NAMED_LOGITS: named.shape[-1]}
        if head.hidden_states:
            columns[contract.HIDDEN_STATES] = decoder.outputs[contract.HIDDEN_STATES].width
        if head.logits:
            columns[contract.LOGITS] = self.model.target_vocabulary
        if head.alignment:
            columns[contract.ALIGNMENT] = self.model.max_source_tokens
        return inputs, {
            name: np.zeros((len(batch), width, count), decoder.outputs[name].dtype)
            for name, count in columns.items()
        }


def feature_input(encoder: Graph) -> str | None:
    """Return the input that takes a source's features, if the encoder has one."""
    return next(
        filter(encoder.inputs.__contains__, (contract.SOURCE_FEATURES, contract.VERIFIER_STATES)), None
    )


def _id_lists(lists: list[list[list[int]]], width: int, filler: int) -> NDArray[np.int64]:
    """Pad a list of ids for each node of each row to [rows, width, at least 1]."""
    longest = max((max(map(len, row)) for row in lists if any(row)), default=0)
    array = np.full((len(lists), width, max(longest, 1)), filler, np.int64)
    for row, nodes in enumerate(lists if longest else ()):
        for node, ids in enumerate(nodes):
            array[row, node, : len(ids)] = ids
    return array
