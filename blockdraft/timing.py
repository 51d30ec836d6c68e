"""Timing drafted decoding beside plain decoding."""

import logging
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from blockdraft.errors import InputError
from blockdraft.generator import Generator
from blockdraft.options import Options
from blockdraft.results import Result
from blockdraft.speech.audio import RATE, Samples

logger = logging.getLogger(__name__)

_SOUND_TOKENS = 24  # A model may describe a sound that is not speech without end.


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


def decode(generator: Generator, inputs: list[Any], options: Options) -> Sequence[Result]:
    """Return the results of texts, or for a model of speech, of recordings."""
    return (generator.transcribe if generator.bundle.manifest.speech else generator.generate)(inputs, options)


def built_in_sounds(options: Options) -> tuple[list[Samples], Options]:
    """Return two rising tones of a second each, and options under which a model writes a little for them."""
    phases = np.pi * np.arange(RATE) ** 2 / RATE**2
    limit = options.max_new_tokens or max(_SOUND_TOKENS, options.min_new_tokens or 0)
    sounds = [(0.3 * np.sin(hertz * phases)).astype(np.float32) for hertz in (1000, 4000)]
    return sounds, replace(options, raw=True, max_new_tokens=limit)


def time_drafting(generator: Generator, batches: Iterable[list[Any]], options: Options) -> Comparison:
    """Decode each batch both ways in turn, so that a busy machine slows both alike."""
    is_speech = bool(generator.bundle.manifest.speech)
    tasks = generator.speech if is_speech else generator.tasks
    options = tasks.checked(options)  # A preset excludes a choice of drafter.
    if options.samples and options.seed is None:  # so that both sides decode the same text
        options = replace(options, seed=0)
    sides, brief = (
        (replace(options, drafter="none"), options),
        replace(options, max_new_tokens=4, min_new_tokens=None),
    )
    results: tuple[list[Result], list[Result]] = ([], [])
    seconds = [0.0, 0.0]
    if is_speech:  # Nothing can be copied, so the 4-bit drafter is wanted from the first window on.
        generator.runtime.prepare_drafters(options)
    for index, batch in enumerate(batches):
        if index == 0:  # the first run pays for page faults
            decode(generator, *(built_in_sounds(brief) if is_speech else (batch, brief)))
        for side in (0, 1) if index % 2 else (1, 0):
            start = time.perf_counter()
            decoded = decode(generator, batch, sides[side])
            seconds[side] += time.perf_counter() - start
            for given, result in zip(batch, decoded, strict=True):
                if is_speech and result.error and side:
                    logger.warning("%s: %s", given, result.error)
            results[side].extend(decoded)
    pairs = [pair for pair in zip(*results, strict=True) if pair[0].verifier_passes or not pair[0].error]
    if not any(result.verifier_passes for result in results[0]):
        raise InputError(
            "There is no speech to time. Give a recording, or a folder of them."
            if is_speech
            else "There is no text to time. Give a file with one input a line."
        )
    same = sum(plain.token_ids == drafted.token_ids for plain, drafted in pairs)
    plain, drafted = (Timing.of([pair[side] for pair in pairs], seconds[side]) for side in (0, 1))
    return Comparison(plain, drafted, plain.seconds / drafted.seconds, len(pairs), same)
