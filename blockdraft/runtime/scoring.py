"""The verifier outside a search: encoding, teacher-forced scoring, and timing a pass."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from blockdraft.bundle import formats
from blockdraft.bundle.contract import MAX_CANDIDATES, MAX_NAMED
from blockdraft.bundle.manifest import Rules
from blockdraft.engines.rows import DEFAULT_HEAD, Features, Head, Row, Scores, Source, Tree
from blockdraft.errors import BundleError, InputError, OptionError
from blockdraft.options import DecodingOptions
from blockdraft.runtime import step
from blockdraft.runtime.core import Runtime
from blockdraft.runtime.drafting.acceptance import Estimates
from blockdraft.runtime.drafting.base import Proposer
from blockdraft.runtime.drafting.draft import Draft
from blockdraft.runtime.drafting.networks import heard_positions
from blockdraft.runtime.search.sequence import Sequence
from blockdraft.runtime.sources import whole_numbers

__all__ = ["Scorer", "Scores", "StateKeeper", "Window"]

_BLOCK = 16  # Every engine has room for this many tokens in a pass.
_ENCODED_TOGETHER = 16
_TIMED_DRAFT_LEN = 6

Value = TypeVar("Value")


class _HasRuntime(Protocol):
    runtime: Runtime


class Window(NamedTuple):
    """One greedy decoding of a window of speech."""

    tokens: list[int]  # This is the decoder's own list, which grows until the decoding ends.
    forced: int  # So many tokens after the first are the prompt.
    states: NDArray[np.float32]  # These end where a trained drafter stops reading.


class StateKeeper(Proposer):
    """This drafter proposes nothing. It keeps the encoder's states on the CPU, which saves encoding twice."""

    def __init__(self) -> None:
        self.states: dict[tuple[int, ...], NDArray[np.float32]] = {}
        self.windows: list[Window] = []

    def encode(self, states: Mapping[Sequence, Features | None]) -> None:
        for sequence, own in states.items():
            if (features := sequence.row.source.features) is None:
                self.states[tuple(sequence.source_ids)] = np.asarray(own)
            elif not sequence.options.samples:
                heard = np.asarray(own)[: heard_positions(features)].copy()
                self.windows.append(Window(sequence.tokens, len(sequence.rules.prefix), heard))

    def draft(self, batch: list[Sequence], limits: list[int], estimates: Estimates) -> list[Draft]:
        return [Draft() for _ in batch]


class Scorer:
    """Each call waits for the generator's running batch to end, and has the model to itself."""

    def __init__(self, generator: _HasRuntime) -> None:
        self._runtime = generator.runtime

    @contextmanager
    def in_int8(self) -> Iterator[None]:
        """Within this, the fused engine runs INT8 copies of FP32 weights, for all the generator's callers."""
        loop = self._runtime.loop
        verifier = loop.verifier
        if self._runtime.setup.precision == "fp32":
            loop.verifier = verifier.in_int8()
        try:
            yield
        finally:
            loop.verifier = verifier

    def encode(self, sources: list[list[int]] | list[Source]) -> list[NDArray[np.float32]]:
        """Return the encoder's output for each source, [source, width]."""
        loop, states = self._runtime.loop, dict[int, NDArray[np.float32]]()
        checked = [self._source(source) for source in sources]

        def encode_together(group: list[int]) -> list[NDArray[np.float32]]:
            rows = [Row(checked[index]) for index in group]
            return list(map(loop.verifier.to_host, loop.verifier.encode(rows)))

        order = sorted(range(len(sources)), key=lambda index: -checked[index].length)
        size = min(self._runtime.capabilities.max_rows, _ENCODED_TOGETHER)
        for start in range(0, len(order), size):
            group = order[start : start + size]
            states |= zip(group, loop.run_alone(partial(encode_together, group)), strict=True)
        return [states[index] for index in range(len(sources))]

    def score(
        self,
        source_ids: list[int] | Source,
        decoder_ids: list[int],
        *,
        candidates: int | None = None,
        named: list[list[int]] | None = None,
        hidden_states: bool = False,
    ) -> Scores:
        """Score what follows each of `decoder_ids`, under no rules. `named` lists token ids for each."""
        loop, named = self._runtime.loop, named or []
        self._check(decoder_ids, head := Head(candidates, bool(named), hidden_states), named)
        row = Row(self._source(source_ids))

        def score_blocks() -> list[Scores]:
            loop.verifier.encode([row])
            passes = []
            for start in range(0, len(decoder_ids), _BLOCK):
                tree = Tree.chain(decoder_ids[start : start + _BLOCK])
                tree.named = named[start : start + _BLOCK]
                passes.append(loop.verifier.score({row: tree}, head)[row])
                loop.verifier.keep(row, [len(tree.tokens) - 1])
            return passes

        fields = zip(*loop.run_alone(score_blocks), strict=True)
        return Scores._make(None if parts[0] is None else np.concatenate(parts) for parts in fields)

    def with_timers(
        self,
        source_ids: list[int] | Source,
        rules: Rules,
        rows: int,
        measure: Callable[[Callable[[int], float], Callable[[], float]], Value],
    ) -> Value:
        """Fill a batch with one source, and return what `measure` makes of two timers.

        The first gives the seconds of a pass of some width, and the second those of a run of the drafter.
        """
        runtime, verifier = self._runtime, self._runtime.loop.verifier
        source, options = self._source(source_ids), DecodingOptions()
        requests = [runtime.request(source, rules, options, runtime.bundle.manifest) for _ in range(rows)]
        batch = [request.sequence for request in requests]

        def time_pass(width: int) -> float:
            trees = {sequence.row: Tree.chain(sequence.tokens * width) for sequence in batch}
            start = time.perf_counter()
            verifier.score(trees)
            return time.perf_counter() - start

        def time_drafter() -> float:
            limits, start = [min(_TIMED_DRAFT_LEN, batch[0].draft_room + 1)] * rows, time.perf_counter()
            drafts = runtime.drafters["model"].draft(batch, limits, [None] * rows)
            return (time.perf_counter() - start) / max(1, *(draft.runs for draft in drafts))

        def encode_and_measure() -> Value:
            step.encode(verifier, requests)
            return measure(time_pass, time_drafter)

        return runtime.loop.run_alone(encode_and_measure)

    def _source(self, given: list[int] | Source) -> Source:
        return given if isinstance(given, Source) else Source.of_ids(self._runtime.sources.checked_ids(given))

    def _check(self, decoder_ids: list[int], head: Head, named: list[list[int]]) -> None:
        bundle, model = self._runtime.bundle, self._runtime.bundle.manifest.model
        if head != DEFAULT_HEAD and not formats.has_full_verifier(bundle.manifest):
            raise BundleError(
                f"{bundle.folder} was exported without log-probabilities, hidden states or a choice of "
                f"candidates. Run: {bundle.upgrade_command}"
            )
        most = min(MAX_CANDIDATES, model.target_vocabulary)
        if head.candidates is not None and not 0 < head.candidates <= most:
            raise OptionError.invalid("candidates", head.candidates, f"Give 1 to {most}")
        if named and (
            list(map(len, named)) != [len(named[0])] * len(decoder_ids) or len(named[0]) > MAX_NAMED
        ):
            raise OptionError(f"Name as many ids for each decoder id, and at most {MAX_NAMED}.", "named")
        if not decoder_ids:
            raise InputError("There are no decoder ids. Give at least the start token.")
        limit = min(self._runtime.capabilities.max_new_tokens, model.decoder_positions or len(decoder_ids))
        if len(decoder_ids) > limit:
            raise InputError(f"There are {len(decoder_ids)} decoder ids. Give 1 to {limit}.")
        if not all(
            0 <= token < model.target_vocabulary for token in whole_numbers(chain(decoder_ids, *named))
        ):
            raise InputError(f"There is an unknown id. Give ids from 0 to {model.target_vocabulary - 1}.")
