"""Timing several decoding settings on the same samples, interleaved, at batch 1."""

import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import TypeVar

import numpy as np

from blockdraft.bundle.manifest import Costs
from blockdraft.calibration.findings import Drafting, SampleOutput, Trial
from blockdraft.calibration.samples import Sample, for_seconds
from blockdraft.generator import Generator
from blockdraft.options import Options
from blockdraft.results import Result
from blockdraft.text.streaming import Span, SpanSplitter
from blockdraft.timing import decode

_FIXED_BLOCKS = (2, 5, 8, 15)
_MAX_SAMPLES = 100
_SHOWN_OUTPUTS = 4

Name = TypeVar("Name", bound=Hashable)


@dataclass
class Run:
    results: list[Result] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def tokens(self) -> int:
        return sum(result.generated_tokens for result in self.results)


def run_interleaved(
    generator: Generator,
    samples: list[Sample],
    settings: Mapping[Name, Options],
    seconds: float,
    min_items: int = 1,
) -> dict[Name, Run]:
    runs, names = {name: Run() for name in settings}, list(settings)
    for index, sample in enumerate(for_seconds(samples, seconds, min_items)):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            start = time.perf_counter()
            runs[name].results += decode(generator, [sample.input], settings[name])
            runs[name].seconds += time.perf_counter() - start
    return runs


def try_drafting(
    generator: Generator, costs: Costs, samples: list[Sample], options: Options, seconds: float
) -> Drafting:
    settings = {"plain": replace(options, drafter="none"), "adaptive": options}
    if (manifest := generator.bundle.manifest).drafter is not None:
        names = ("model",) if manifest.speech else ("model", "copy")  # Speech has nothing to copy.
        settings |= {f"adaptive, {name} alone": replace(options, drafter=name) for name in names}
    fixed = options
    if manifest.speech and "int4" in generator.runtime.drafters:  # It is the only built-in one that hears.
        generator.runtime.prepare_drafters(options)
        fixed = options if manifest.drafter else replace(options, drafter="int4")
    settings |= {f"block {size}": replace(fixed, block_size=size) for size in _FIXED_BLOCKS}
    runs = run_interleaved(generator, samples[:_MAX_SAMPLES], settings, seconds)
    results = runs["adaptive"].results
    return Drafting(
        setup=generator.setup,
        costs=costs,
        samples=len(results),
        trials=[
            Trial(
                name=name,
                block_size=settings[name].block_size,
                speed_up=runs["plain"].seconds / run.seconds,
                tokens_per_second=run.tokens / run.seconds,
                tokens_per_pass=run.tokens / sum(result.verifier_passes for result in run.results),
            )
            for name, run in runs.items()
        ],
        accepted_lengths=_accepted_lengths(results),
        outputs=[
            SampleOutput(sample.source, _spans(result, generator, options))
            for sample, result in zip(samples, results[:_SHOWN_OUTPUTS], strict=False)
        ],
    )


def _spans(result: Result, generator: Generator, options: Options) -> list[Span]:
    splitter = SpanSplitter(generator.tokenizer.variant(pretokenized=options.pretokenized))
    for token, is_drafted in zip(result.token_ids, result.drafted, strict=False):
        if not generator.bundle.manifest.speech or generator.speech.whisper.text_ids([token]):
            splitter.add([token], [is_drafted])
    return splitter.spans(result.text)


def _accepted_lengths(results: list[Result]) -> list[int]:
    lengths = [len(list(run)) for result in results for drafted, run in groupby(result.drafted) if drafted]
    lengths += [0] * (sum(result.verifier_passes for result in results) - len(lengths))
    return [int(count) for count in np.bincount(lengths)]
