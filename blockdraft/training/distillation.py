"""Turn text into a corpus of the verifier's outputs and encoder states, reusing shards on disk."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from operator import eq
from pathlib import Path
from typing import cast

from blockdraft.errors import InputError, TrainingError
from blockdraft.generator import Generator
from blockdraft.options import Drafter, Options
from blockdraft.runtime.scoring import Scorer, StateKeeper
from blockdraft.text.prompt import Prompt, require_text
from blockdraft.training.corpus import Corpus, Shard
from blockdraft.training.progress import Ticker
from blockdraft.training.text_files import Line, TextFiles

logger = logging.getLogger(__name__)

SHARD_TOKENS = 12_000  # A shard holds about this many source tokens.
_COMPARED_LINES = 8
_MIN_AGREEMENT = 0.95  # INT8 is used if this share of its tokens agrees with FP32's.

Item = tuple[Line, Prompt]


class Distiller:
    def __init__(self, generator: Generator, options: Options, folder: Path) -> None:
        self._generator, self._folder = generator, folder
        self._keeper = StateKeeper()
        drafter = cast(Drafter, self._keeper)  # The runtime takes its own kind of drafter there too.
        self._options = replace(options, drafter=drafter, batch_size=64, batch_tokens=4096)
        self._left_out: list[str] = []

    def prepare(self, text: TextFiles, deadline: float, *, with_states: bool) -> Corpus:
        """Prepare shards until `deadline`, and at least one shard however late it is."""
        # Held-out targets are always the verifier's own, so that they measure real tokens a pass.
        held_out = Shard(self._folder / "held-out.ids")
        if held_out.path.exists() or self._write(held_out, list(self._prompts(text.held_out))):
            self._add_states(held_out)
        with self._fastest_precision(held_out):
            shards = list(self._prepared(text, deadline, with_states=with_states))
        if self._left_out:
            logger.warning("Some lines are left out, such as %s", self._left_out[0])
        if not shards or not held_out.path.exists():
            raise TrainingError(
                f"Too few lines of {text.sources} can be decoded. Fix them, or give other text."
            )
        return Corpus(shards, held_out.read(states=True), with_states)

    def _fastest_precision(self, held_out: Shard) -> AbstractContextManager[None]:
        """Return a context that runs in INT8, if that changes few tokens. A drafter misses far more."""
        examples = held_out.read(states=False)[:_COMPARED_LINES] if held_out.path.exists() else []
        scorer = Scorer(self._generator)

        def best_ids() -> list[int]:
            scores = (scorer.score(row.source.tolist(), row.target[:-1].tolist()) for row in examples)
            return [token for each in scores for token in each.best_ids[:, 0].tolist()]

        exact = best_ids()
        with scorer.in_int8():
            agreed = sum(map(eq, exact, best_ids()))
        return scorer.in_int8() if agreed >= _MIN_AGREEMENT * len(exact) else nullcontext()

    def _prepared(self, text: TextFiles, deadline: float, *, with_states: bool) -> Iterator[Shard]:
        ticker, has_any = Ticker(), False
        for shard in self._shards(text, deadline):
            if with_states and not shard.has_states:
                if has_any and time.monotonic() > deadline:
                    continue
                self._add_states(shard)
            self._keeper.states.clear()
            has_any = True
            yield shard
            if ticker.due():
                logger.info("Prepared %s of %s lines", f"{int(shard.path.stem):,}", f"{text.length:,}")

    def _shards(self, text: TextFiles, deadline: float) -> Iterator[Shard]:
        """Yield the stored shards, then new ones. Each is named after its last line of text."""
        stored = sorted(self._folder.glob("[0-9]*.ids"))
        yield from map(Shard, stored)
        done = int(stored[-1].stem) if stored else 0
        for items in _in_groups(self._prompts(text.training_lines(after=done))):
            if done and time.monotonic() > deadline:
                logger.info(
                    "Training on the first %s of %s lines. A longer or a second run prepares more.",
                    *(f"{count:,}" for count in (done, text.length)),
                )
                return
            if self._write(shard := Shard(self._folder / f"{items[-1][0].number:010}.ids"), items):
                done = items[-1][0].number
                yield shard

    def _prompts(self, lines: Iterable[Line]) -> Iterator[Item]:
        for line in lines:
            try:
                require_text(line.target or "", "target")
                yield line, self._generator.prompter.build(line.source, self._options)
            except InputError as error:
                self._left_out = self._left_out or [f"line {line.number}: {error}"]

    def _write(self, shard: Shard, items: list[Item]) -> bool:
        """Write the ids of these examples to the shard, and return whether there were any."""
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

    def _add_states(self, shard: Shard) -> None:
        if shard.has_states:
            return
        known = self._keeper.states
        sources = [tuple(example.source.tolist()) for example in shard.read(states=False)]
        missing = list(set(sources) - known.keys())
        known |= zip(missing, Scorer(self._generator).encode(list(map(list, missing))), strict=True)
        shard.write_states([known[source] for source in sources])


def _in_groups(items: Iterable[Item]) -> Iterator[list[Item]]:
    """Yield groups that each fill one shard."""
    group, tokens = [], 0
    for item in items:
        group.append(item)
        if (tokens := tokens + len(item[1].source_ids)) >= SHARD_TOKENS:
            yield group
            group, tokens = [], 0
    if group:
        yield group
