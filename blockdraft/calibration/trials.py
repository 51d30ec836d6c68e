"""Decoding the same samples in several ways in turn, at batch 1, and what drafting then yields."""

import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import TypeVar

import numpy as np

from blockdraft.calibration.findings import Drafting, Shown, Trial
from blockdraft.calibration.samples import Sample, for_seconds
from blockdraft.runtime.generator import Generator
from blockdraft.runtime.options import Options
from blockdraft.runtime.results import Result
from blockdraft.runtime.text.spans import spans_of

_FIXED_BLOCKS = (2, 5, 8, 15)
_MOST_SAMPLES = 100
_SHOWN = 4

Name = TypeVar("Name", bound=Hashable)


@dataclass
class Run:
    results: list[Result] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def tokens(self) -> int:
        return sum(it.generated_tokens for it in self.results)


def run_in_turn(
    generator: Generator,
    samples: list[Sample],
    settings: Mapping[Name, Options],
    seconds: float,
    least: int = 1,
) -> dict[Name, Run]:
    runs, names = {name: Run() for name in settings}, list(settings)
    for index, sample in enumerate(for_seconds(samples, seconds, least)):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            start = time.perf_counter()
            runs[name].results += generator.generate(sample.source, settings[name])
            runs[name].seconds += time.perf_counter() - start
    return runs


def try_drafting(generator: Generator, samples: list[Sample], options: Options, seconds: float) -> Drafting:
    settings = {"plain": replace(options, drafter="none"), "adaptive": options}
    if generator.bundle.manifest.drafter is not None:
        settings |= {f"adaptive, {it} alone": replace(options, drafter=it) for it in ("model", "copy")}
    settings |= {f"block {size}": replace(options, block_size=size) for size in _FIXED_BLOCKS}
    runs = run_in_turn(generator, samples[:_MOST_SAMPLES], settings, seconds)
    results = runs["adaptive"].results
    tokenizer = generator.tokenizer.variant(pretokenized=options.pretokenized)
    return Drafting(
        setup=generator.setup,
        costs=generator.planner.costs.costs,
        samples=len(results),
        trials=[
            Trial(
                name=name,
                block_size=settings[name].block_size,
                speed_up=runs["plain"].seconds / run.seconds,
                tokens_per_second=run.tokens / run.seconds,
                tokens_per_pass=run.tokens / sum(it.verifier_passes for it in run.results),
            )
            for name, run in runs.items()
        ],
        accepted_lengths=_accepted_lengths(results),
        outputs=[
            Shown(it.source, spans_of(result, tokenizer))
            for it, result in zip(samples, results[:_SHOWN], strict=False)
        ],
    )


def _accepted_lengths(results: list[Result]) -> list[int]:
    lengths = [len(list(run)) for it in results for drafted, run in groupby(it.drafted) if drafted]
    lengths += [0] * (sum(it.verifier_passes for it in results) - len(lengths))
    return [int(count) for count in np.bincount(lengths)]
