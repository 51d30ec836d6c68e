"""The verifier outside the decoding loop: encoding, teacher-forced scoring, and timing a pass."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from blockdraft.bundle.contract import MAX_CANDIDATES, MAX_NAMED
from blockdraft.engines.native.engine import NativeEngine
from blockdraft.errors import InputError, OptionError
from blockdraft.generator import Generator
from blockdraft.options import Options
from blockdraft.runtime.model.cached_model import States
from blockdraft.runtime.model.tree import BatchRow, Head, Tree
from blockdraft.runtime.model.verifier import Scores
from blockdraft.runtime.search.sequence import Sequence
from blockdraft.text.prompt import Prompt

__all__ = ["Scorer", "Scores"]

_BLOCK = 16  # tokens a pass, which every backend has room for
_ENCODED_TOGETHER = 16
_TIMED_DRAFT_LEN = 6


class Scorer:
    """Each call waits for the generator's running batch to end, and has the model to itself."""

    def __init__(self, generator: Generator) -> None:
        self._generator, self._model = generator, generator.bundle.manifest.model

    @contextmanager
    def in_int8(self) -> Iterator[None]:
        """Within this, the fused engine runs INT8 copies of FP32 weights, for all the generator's callers."""
        model, is_full = self._generator.verifier.model, self._generator.precision == "fp32"
        engines = [
            each for each in (model.encoder, model.decoder) if is_full and isinstance(each, NativeEngine)
        ]
        programs = {engine: engine.program for engine in engines}
        try:
            for engine in engines:
                engine.program = engine.quantised
            yield
        finally:
            for engine, program in programs.items():
                engine.program = program

    def encode(self, sources: list[list[int]]) -> list[NDArray[np.float32]]:
        """The encoder's output for each source, [source, width]."""
        model, states = self._generator.verifier.model, dict[int, NDArray[np.float32]]()
        order = sorted(range(len(sources)), key=lambda index: -len(sources[index]))
        for start in range(0, len(order), size := model.max_rows or _ENCODED_TOGETHER):
            group = order[start : start + size]
            with self._rows([sources[index] for index in group]) as rows:
                states |= zip(group, map(model.to_host, rows.values()), strict=True)
        return [states[index] for index in range(len(sources))]

    def score(
        self,
        source_ids: list[int],
        decoder_ids: list[int],
        *,
        candidates: int | None = None,
        named: list[list[int]] | None = None,
        hidden_states: bool = False,
    ) -> Scores:
        """What follows each of `decoder_ids`, under no rules. `named` lists token ids for each of them."""
        verifier, named, passes = self._generator.verifier, named or [], []
        self._check(decoder_ids, candidates, named)
        with self._rows([source_ids]) as rows:
            [row] = rows
            for start in range(0, len(decoder_ids), _BLOCK):
                tree = Tree.chain(decoder_ids[start : start + _BLOCK])
                tree.named = named[start : start + _BLOCK]
                passes.append(verifier.score({row: tree}, Head(candidates, bool(named), hidden_states))[row])
                verifier.keep(row, [len(tree.tokens) - 1])
        fields = zip(*passes, strict=True)
        return Scores._make(None if parts[0] is None else np.concatenate(parts) for parts in fields)

    @contextmanager
    def timers(
        self, prompt: Prompt, options: Options, batch_size: int
    ) -> Iterator[tuple[Callable[[int], float], Callable[[], float]]]:
        """For a batch of one prompt, in seconds: a pass of some width, and a run of the bundle's drafter."""
        with self._rows([prompt.source_ids] * batch_size) as rows:
            batch = [Sequence(prompt, options, self._model) for _ in rows]
            for sequence, states in zip(batch, rows.values(), strict=True):
                sequence.encoder_states = states

            def time_pass(width: int) -> float:
                trees, start = dict.fromkeys(rows, Tree.chain(batch[0].tokens * width)), time.perf_counter()
                self._generator.verifier.score(trees)
                return time.perf_counter() - start

            def time_drafter() -> float:
                drafter, start = self._generator.intake.drafters["model"], time.perf_counter()
                assert drafter is not None
                drafts = drafter.draft(batch, [min(_TIMED_DRAFT_LEN, batch[0].draft_room + 1)] * batch_size)
                return (time.perf_counter() - start) / max(1, *(draft.runs for draft in drafts))

            yield time_pass, time_drafter

    def _check(self, decoder_ids: list[int], candidates: int | None, named: list[list[int]]) -> None:
        gpu, vocabulary = self._generator.gpu, self._model.target_vocabulary
        if candidates is not None and not 0 < candidates <= min(MAX_CANDIDATES, vocabulary):
            raise OptionError.invalid(
                "candidates", candidates, f"Give 1 to {min(MAX_CANDIDATES, vocabulary)}"
            )
        if named and (
            list(map(len, named)) != [len(named[0])] * len(decoder_ids) or len(named[0]) > MAX_NAMED
        ):
            raise OptionError(f"Name as many ids for each decoder id, and at most {MAX_NAMED}.", "named")
        limit = (gpu.limits.max_new_tokens if gpu else self._model.decoder_positions) or math.inf
        if not 0 < len(decoder_ids) <= limit:
            raise InputError(f"There are {len(decoder_ids)} decoder ids. Give 1 to {limit}.")
        if not all(0 <= token < vocabulary for token in chain(decoder_ids, *named)):
            raise InputError(f"There is an unknown id. Give ids from 0 to {vocabulary - 1}.")

    @contextmanager
    def _rows(self, sources: list[list[int]]) -> Iterator[dict[BatchRow, States | None]]:
        rows = [BatchRow(self._generator.prompter.checked_ids(source)) for source in sources]
        with self._generator.scheduler.exclusive() as verifier:
            yield dict(zip(rows, verifier.add(rows), strict=True))
