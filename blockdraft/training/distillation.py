"""Turn inputs into a corpus of the verifier's outputs and encoder states, reusing shards on disk."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from operator import eq
from pathlib import Path
from typing import Generic, TypeVar, cast

from blockdraft.engines.rows import Source
from blockdraft.errors import InputError, TrainingError
from blockdraft.export.precision.instrumented import Example, decoded_examples
from blockdraft.generator import Generator
from blockdraft.options import Drafter, Options
from blockdraft.runtime.scoring import Scorer, StateKeeper
from blockdraft.speech.audio import Samples
from blockdraft.speech.features import POSITION
from blockdraft.text.prompt import Prompt, require_text
from blockdraft.training.corpus import Corpus, Shard
from blockdraft.training.progress import Ticker
from blockdraft.training.recordings import Recordings
from blockdraft.training.text_files import Line, TextFiles

logger = logging.getLogger(__name__)

SHARD_TOKENS = 12_000  # A shard holds about this many source tokens, or positions of speech.
_COMPARED_LINES, _COMPARED_WINDOWS = 8, 4
_MIN_AGREEMENT = 0.95  # INT8 is used if this share of its tokens agrees with FP32's.

Inputs = TypeVar("Inputs", TextFiles, Recordings)
Item = TypeVar("Item")
Numbered = tuple[int, int, Item]  # An item comes after its number among the inputs and its source's length.


class Distiller(ABC, Generic[Inputs, Item]):
    def __init__(self, generator: Generator, inputs: Inputs, options: Options, folder: Path) -> None:
        self._generator, self._folder = generator, folder
        self._inputs: Inputs = inputs
        self._keeper = StateKeeper()
        drafter = cast(Drafter, self._keeper)  # The runtime takes its own kind of drafter there too.
        self._options = replace(options, drafter=drafter, batch_size=64, batch_tokens=4096)
        self._left_out: list[str] = []

    def prepare(self, deadline: float, *, with_states: bool) -> Corpus:
        """Prepare shards until `deadline`, and at least one shard however late it is."""
        # Held-out targets are always the verifier's own, so that they measure real tokens a pass.
        held_out = Shard(self._folder / "held-out.ids")
        if held_out.path.exists() or self._write(held_out, self._held_out()):
            self._add_states(held_out)
        with self._fastest_precision(self._compared(held_out) if held_out.path.exists() else []):
            shards = list(self._prepared(deadline, with_states=with_states))
        if self._left_out:
            logger.warning("Some lines are left out, such as %s", self._left_out[0])
        if not shards or not held_out.path.exists():
            raise TrainingError(
                f"Too little of {self._inputs.sources} can be decoded. Fix it, or give other inputs."
            )
        return Corpus(shards, held_out.read(states=True), with_states)

    @abstractmethod
    def _held_out(self) -> list[Item]: ...

    @abstractmethod
    def _items(self, after: int) -> Iterator[Numbered[Item]]:
        """Yield the items to train on whose numbers are above `after`."""

    @abstractmethod
    def _compared(self, held_out: Shard) -> list[Example]:
        """Return the few examples on which INT8 is tried."""

    @abstractmethod
    def _write(self, shard: Shard, items: list[Item]) -> bool:
        """Write the ids of these examples to the shard, and return whether there were any."""

    def _fastest_precision(self, examples: list[Example]) -> AbstractContextManager[None]:
        """Return a context that runs in INT8, if that changes few tokens. A drafter misses far more."""
        scorer = Scorer(self._generator)

        def best_ids() -> list[int]:
            return [token for each in examples for token in scorer.score(*each).best_ids[:, 0].tolist()]

        exact = best_ids()
        with scorer.in_int8():
            agreed = sum(map(eq, exact, best_ids()))
        return scorer.in_int8() if agreed >= _MIN_AGREEMENT * len(exact) else nullcontext()

    def _prepared(self, deadline: float, *, with_states: bool) -> Iterator[Shard]:
        ticker, has_any = Ticker(), False
        for shard in self._shards(deadline):
            if with_states and not shard.has_states:
                if has_any and time.monotonic() > deadline:
                    continue
                self._add_states(shard)
            self._keeper.states.clear()
            has_any = True
            yield shard
            if ticker.due():
                logger.info("Prepared %s", self._inputs.progress(int(shard.path.stem)))

    def _shards(self, deadline: float) -> Iterator[Shard]:
        """Yield the stored shards, then new ones. Each is named after the number of its last item."""
        stored = sorted(self._folder.glob("[0-9]*.ids"))
        yield from map(Shard, stored)
        done = int(stored[-1].stem) if stored else 0
        for last, items in _in_groups(self._items(after=done)):
            if done and time.monotonic() > deadline:
                share = self._inputs.progress(done)
                logger.info("Training on the first %s. A longer or a second run prepares more.", share)
                return
            if self._write(shard := Shard(self._folder / f"{last:010}.ids"), items):
                done = last
                yield shard

    def _add_states(self, shard: Shard) -> None:
        if shard.has_states:
            return
        known = self._keeper.states
        sources = [tuple(example.source.tolist()) for example in shard.read(states=False)]
        missing = list(set(sources) - known.keys())
        known |= zip(missing, Scorer(self._generator).encode(list(map(list, missing))), strict=True)
        shard.write_states([known[source] for source in sources])


class TextDistiller(Distiller[TextFiles, tuple[Line, Prompt]]):
    def _held_out(self) -> list[tuple[Line, Prompt]]:
        return list(self._prompts(self._inputs.held_out))

    def _items(self, after: int) -> Iterator[Numbered[tuple[Line, Prompt]]]:
        for line, prompt in self._prompts(self._inputs.training_lines(after)):
            yield line.number, len(prompt.source_ids), (line, prompt)

    def _compared(self, held_out: Shard) -> list[Example]:
        rows = held_out.read(states=False)[:_COMPARED_LINES]
        return [(Source.of_ids(row.source.tolist()), row.target[:-1].tolist()) for row in rows]

    def _prompts(self, lines: Iterable[Line]) -> Iterator[tuple[Line, Prompt]]:
        for line in lines:
            try:
                require_text(line.target or "", "target")
                yield line, self._generator.prompter.build(line.source, self._options)
            except InputError as error:
                self._left_out = self._left_out or [f"line {line.number}: {error}"]

    def _write(self, shard: Shard, items: list[tuple[Line, Prompt]]) -> bool:
        if items and items[0][0].target is not None:
            outputs = [self._tokenise(line.target or "", prompt) for line, prompt in items]
        else:
            results = self._generator.generate_from_ids(
                [prompt.source_ids for _, prompt in items], self._options
            )
            outputs = [
                result.token_ids + ([] if result.eos_token is None else [result.eos_token])
                for result in results
            ]
        kept = [(prompt, ids) for (_, prompt), ids in zip(items, outputs, strict=True) if ids]
        if kept:
            targets = [[prompt.rules.start_token or 0, *ids] for prompt, ids in kept]
            shard.write_ids([prompt.source_ids for prompt, _ in kept], targets)
        return bool(kept)

    def _tokenise(self, target: str, prompt: Prompt) -> list[int]:
        rules, manifest = prompt.rules, self._generator.bundle.manifest
        ids = [*self._generator.prompter.targets.encode(target, rules, self._options), *rules.eos_tokens[:1]]
        return [token for token in ids if token < manifest.model.target_vocabulary][: rules.max_new_tokens]


class SpeechDistiller(Distiller[Recordings, Samples]):
    """An example is a window as transcription decodes it, with its prompt and timestamps."""

    def _held_out(self) -> list[Samples]:
        return self._inputs.held_out

    def _items(self, after: int) -> Iterator[Numbered[Samples]]:
        for number, samples in self._inputs.passages(after):
            yield number, len(samples) // POSITION, samples

    def _compared(self, held_out: Shard) -> list[Example]:
        options = replace(self._options, drafter="none")
        return decoded_examples(self._generator, self._inputs.held_out[:_COMPARED_WINDOWS], options)

    def _write(self, shard: Shard, items: list[Samples]) -> bool:
        """The states go first, since they cannot be made again from the ids."""
        manifest = self._generator.bundle.manifest
        self._keeper.windows.clear()
        self._generator.transcribe(items, self._options)
        # A window that does not end by itself is usually a loop.
        if kept := [each for each in self._keeper.windows if each.tokens[-1] in manifest.rules.eos_tokens]:
            shard.write_states([each.states for each in kept])
            masks = [[manifest.model.target_vocabulary] * len(each.states) for each in kept]
            shard.write_ids(masks, [each.tokens for each in kept], [each.forced for each in kept])
        return bool(kept)


def _in_groups(items: Iterable[Numbered[Item]]) -> Iterator[tuple[int, list[Item]]]:
    """Yield groups that each fill one shard, after the number of their last item."""
    group, tokens = [], 0
    for number, length, item in items:
        group.append(item)
        if (tokens := tokens + length) >= SHARD_TOKENS:
            yield number, group
            group, tokens = [], 0
    if group:
        yield number, group
