"""Timing drafted decoding beside plain decoding."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from blockdraft.errors import InputError
from blockdraft.generator import Generator
from blockdraft.options import Options
from blockdraft.results import Result


@dataclass(frozen=True)
class Timing:
    median_ms: float
    p95_ms: float
    tokens_per_second: float
    tokens_per_pass: float
    seconds: float

    @classmethod
    def of(cls, results: list[Result], seconds: float) -> "Timing":
        tokens = sum(result.generated_tokens for result in results)
        median, p95 = np.percentile([result.latency_ms for result in results], [50, 95]).tolist()
        return cls(
            median, p95, tokens / seconds, tokens / sum(result.verifier_passes for result in results), seconds
        )


@dataclass(frozen=True)
class Comparison:
    plain: Timing
    drafted: Timing
    speed_up: float
    inputs: int
    identical: int


def time_drafting(generator: Generator, batches: Iterable[list[str]], options: Options) -> Comparison:
    """Decode each batch both ways in turn, so that a busy machine slows both alike."""
    options = generator.tasks.checked(options)  # a preset excludes a choice of drafter
    if options.samples and options.seed is None:  # so that both sides decode the same text
        options = replace(options, seed=0)
    sides = (replace(options, drafter="none"), options)
    results: tuple[list[Result], list[Result]] = ([], [])
    seconds = [0.0, 0.0]
    for index, batch in enumerate(batches):
        if index == 0:  # the first run pays for page faults
            generator.generate(batch, replace(options, max_new_tokens=4, min_new_tokens=None))
        for side in (0, 1) if index % 2 else (1, 0):
            start = time.perf_counter()
            results[side].extend(generator.generate(batch, sides[side]))
            seconds[side] += time.perf_counter() - start
    if not any(result.verifier_passes for result in results[0]):
        raise InputError("There is no text to time. Give a file with one input a line.")
    same = sum(plain.token_ids == drafted.token_ids for plain, drafted in zip(*results, strict=True))
    plain, drafted = map(Timing.of, results, seconds)
    return Comparison(plain, drafted, plain.seconds / drafted.seconds, len(results[0]), same)
