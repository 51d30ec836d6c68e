"""Training examples lie on disk, in shards that are written atomically and read a few at a time."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

from blockdraft.export.tensor_files import write_tensors

_WINDOW = 8  # This many shards are shuffled together.
_FP16_LIMIT = float(np.finfo(np.float16).max)


@dataclass(frozen=True)
class Example:
    source: NDArray[np.int32]
    target: NDArray[np.int32]  # the decoder's start token, the output and its EOS
    states: NDArray[np.float16] | None = None  # the verifier's encoder output: [source, width]
    forced: int = 0  # So many tokens after the target's first are a prompt, which is never drafted.


@dataclass(frozen=True)
class Shard:
    """`NAME.ids` holds the tokens, and `NAME.states` the encoder output, for drafters that read it."""

    path: Path

    @property
    def has_states(self) -> bool:
        return self.path.with_suffix(".states").exists()

    def write_ids(
        self, sources: list[list[int]], targets: list[list[int]], forced: Sequence[int] = ()
    ) -> None:
        arrays: dict[str, NDArray[Any]] = {"forced": np.array(forced, np.int32)} if forced else {}
        for name, rows in (("source", sources), ("target", targets)):
            arrays[name] = np.array([token for row in rows for token in row], np.int32)
            arrays[f"{name}_ends"] = np.cumsum([len(row) for row in rows], dtype=np.int64)
        write_tensors(self.path, arrays)

    def write_states(self, states: list[NDArray[np.float32]]) -> None:
        halves = [array.clip(-_FP16_LIMIT, _FP16_LIMIT).astype(np.float16) for array in states]
        write_tensors(self.path.with_suffix(".states"), {"states": np.concatenate(halves)})

    def read(self, *, states: bool) -> list[Example]:
        arrays = load_file(self.path)

        def rows(array: NDArray[Any], side: str) -> list[NDArray[Any]]:
            return np.split(array, arrays[f"{side}_ends"])[:-1]

        stored = (
            rows(load_file(self.path.with_suffix(".states"))["states"], "source") if states else repeat(None)
        )
        forced = arrays["forced"].tolist() if "forced" in arrays else repeat(0)
        return list(
            map(Example, rows(arrays["source"], "source"), rows(arrays["target"], "target"), stored, forced)
        )


@dataclass(frozen=True)
class Corpus:
    shards: list[Shard]
    held_out: list[Example]
    with_states: bool

    def token_counts(self, vocabulary: int) -> NDArray[np.int64]:
        """Count how often each token occurs in the targets."""
        counts = np.zeros(vocabulary, np.int64)
        for shard in self.shards:
            tokens = np.concatenate([example.target[1:] for example in shard.read(states=False)])
            counts += np.bincount(tokens, minlength=vocabulary)
        return counts

    def batches(self, tokens: int, seed: int) -> Iterator[list[Example]]:
        """Yield shuffled batches of about `tokens` tokens, epoch after epoch."""
        order = random.Random(seed)
        while True:
            shards = order.sample(self.shards, len(self.shards))
            windows = -(-len(shards) // _WINDOW)
            for first in range(windows):
                examples = [
                    example
                    for shard in shards[first::windows]
                    for example in shard.read(states=self.with_states)
                ]
                order.shuffle(examples)
                batches = by_length(examples, tokens)
                yield from order.sample(batches, len(batches))


def by_length(examples: list[Example], tokens: int) -> list[list[Example]]:
    """Group examples of similar length into batches of about `tokens` target tokens.

    An example counts as a quarter of its source if that is longer than its target.
    """
    batches: list[list[Example]] = [[]]
    size = 0
    for example in sorted(examples, key=lambda example: (len(example.target) // 2, len(example.source))):
        if size >= tokens:
            batches.append([])
            size = 0
        batches[-1].append(example)
        size += max(len(example.target), len(example.source) // 4)
    return batches
