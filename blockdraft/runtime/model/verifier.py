"""The model itself: one pass scores a token tree for each row."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from blockdraft.bundle import contract
from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.formats import retired_inputs
from blockdraft.runtime.model.cached_model import Arrays, CachedModel, States, repeat_last
from blockdraft.runtime.model.tree import DEFAULT_HEAD, BatchRow, Head, Tree

_MAX_LOGITS = 1 << 25  # of a pass on the CPU, which bounds its memory
_MIN_WIDTH = 64  # that a row may have in any batch


class Scores(NamedTuple):
    """Arrays [nodes, n], about the token that follows each node. `bundle/contract.py` describes them."""

    best_ids: NDArray[np.int64]
    best_scores: NDArray[np.float32]
    log_sum_exp: NDArray[np.float32] | None = None
    named_logits: NDArray[np.float32] | None = None
    hidden_states: NDArray[np.float32] | None = None
    logits: NDArray[np.float32] | None = None


class Verifier:
    def __init__(self, model: CachedModel[BatchRow], bundle: Bundle, precision: str) -> None:
        self.model, self._bundle, self._precision = model, bundle, precision
        self._is_onnx_int8 = precision == "int8" and not model.is_ragged
        self.skips_padding = model.is_ragged

    @property
    def exact_on_branches(self) -> bool:
        """ONNX Runtime sums a side branch's attention in another order, and INT8 amplifies that last bit."""
        return not self._is_onnx_int8

    @property
    def max_width(self) -> int:
        """Of a tree in the next pass."""
        vocabulary = self._bundle.manifest.model.target_vocabulary
        return self.model.max_block or max(_MIN_WIDTH, _MAX_LOGITS // vocabulary // len(self.model.rows))

    def clone(self) -> Self:
        return type(self)(self.model.clone(), self._bundle, self._precision)

    def recovers(self) -> bool:
        """Drop every row after a failure, and try whether a source of one token can still be decoded."""
        self.model.reset()
        if self.model.max_rows is not None:  # a GPU allocates nothing as it runs, so no request is the cause
            return False
        try:
            self.add([row := BatchRow([0])])
            self.score({row: Tree.chain([0])})
        except Exception:
            return False
        finally:
            self.model.reset()
        return True

    def add(self, rows: list[BatchRow]) -> list[States | None]:
        return self.model.add(rows)

    def remove(self, row: BatchRow) -> None:
        self.model.remove(row, wipe=row.overflowed)

    def score(self, trees: Mapping[BatchRow, Tree], head: Head = DEFAULT_HEAD) -> dict[BatchRow, Scores]:
        """Takes a tree for every row. Unless `keep` follows, the next pass overwrites it."""
        rows, spec = self.model.rows, self._bundle.manifest.model
        batch, starts = [trees[row] for row in rows], [row.length for row in rows]
        head = _covering(head, {tree.head for tree in batch}, spec.candidates)
        sizes = [len(tree.tokens) for tree in batch]
        # ONNX Runtime multiplies a single query with another kernel, which also sums in another order.
        width = max(*sizes, 2 if self._is_onnx_int8 else 1)
        capacity = self.model.reserve(max(starts) + width)
        inputs = dict(self._tree_inputs(batch, width, capacity, head))
        inputs[contract.BANNED] = _id_lists([tree.banned for tree in batch], width, spec.target_vocabulary)
        if contract.PENALISED in self.model.decoder.inputs:
            lists = [tree.penalised for tree in batch]
            inputs[contract.PENALISED] = _id_lists(lists, width, spec.target_vocabulary)
        if self._is_onnx_int8:
            inputs |= retired_inputs(self.model.decoder.inputs, len(rows), width)

        columns = dict.fromkeys((contract.BEST_IDS, contract.BEST_SCORES), head.candidates or spec.candidates)
        if head.logprobs:
            columns |= {contract.LOG_SUM_EXP: 1, contract.NAMED_LOGITS: inputs[contract.NAMED_IDS].shape[-1]}
        if head.hidden_states:
            columns[contract.HIDDEN_STATES] = self.model.decoder.outputs[contract.HIDDEN_STATES].width
        if head.logits:
            columns[contract.LOGITS] = spec.target_vocabulary
        if contract.ALL_LOGITS in self.model.decoder.inputs:
            inputs[contract.ALL_LOGITS] = np.zeros(spec.target_vocabulary * head.logits, np.int64)
        outputs: dict[str, NDArray[Any]] = {
            name: np.zeros((len(rows), width, count), self.model.decoder.outputs[name].dtype)
            for name, count in columns.items()
        }
        blocks = [repeat_last(tree.tokens, 0 if self.model.is_ragged else width) for tree in batch]
        self.model.run(blocks, starts, inputs, outputs)
        for row, is_finite in zip(rows, np.isfinite(outputs[contract.BEST_SCORES]).all((1, 2)), strict=True):
            row.overflowed |= not is_finite
        return {
            row: Scores(**{name: array[index, : sizes[index]] for name, array in outputs.items()})
            for index, row in enumerate(rows)
        }

    def keep(self, row: BatchRow, nodes: list[int]) -> None:
        """Keep these nodes of the last pass in the cache, with their ancestors, and free the rest."""
        if moves := row.keep(nodes, room := self.model.max_cached):
            self.model.move_slots(row, moves)
        row.is_full = room is not None and row.length > room

    def _tree_inputs(self, batch: list[Tree], width: int, capacity: int, head: Head) -> Arrays:
        rows = zip(self.model.rows, batch, strict=True)
        paths = [path for row, tree in rows for path in repeat_last(row.place(tree), width)]
        named = np.empty((len(batch), width, 0), np.int64)
        if head.logprobs:
            named = _id_lists([tree.named for tree in batch], width, 0)
        return {
            contract.POSITION_IDS: np.array([path.bit_count() - 1 for path in paths]).reshape(-1, width),
            contract.ATTENTION_MASK: _bits(paths, capacity).reshape(-1, width, capacity),
            contract.TOP_K: np.zeros(head.candidates or self._bundle.manifest.model.candidates, np.int64),
            contract.NAMED_IDS: named,
        }


def _covering(head: Head, needs: set[Head], candidates: int) -> Head:
    """The least that gives `head` and all of `needs`. By default, a pass returns so many `candidates`."""
    counts, logprobs, hidden_states, logits = zip(head, *needs, strict=True)
    most = max(count or 0 for count in counts)
    return Head(
        most if head.candidates or most > candidates else None, any(logprobs), any(hidden_states), any(logits)
    )


def _bits(masks: list[int], count: int) -> NDArray[np.bool_]:
    """[masks, count]"""
    packed = np.frombuffer(b"".join([mask.to_bytes(-(-count // 8), "little") for mask in masks]), np.uint8)
    return np.unpackbits(packed.reshape(len(masks), -1), 1, count, "little").view(np.bool_)


def _id_lists(lists: list[list[list[int]]], width: int, filler: int) -> NDArray[np.int64]:
    """[batch, width, at least 1]"""
    longest = max((max(map(len, row)) for row in lists if any(row)), default=0)
    array = np.full((len(lists), width, max(longest, 1)), filler, np.int64)
    for row, nodes in enumerate(lists if longest else ()):
        for node, ids in enumerate(nodes):
            array[row, node, : len(ids)] = ids
    return array
