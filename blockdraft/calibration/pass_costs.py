"""Timing the verifier by batch size and block width, and the bundle's drafter by batch size."""

import time
from collections import defaultdict
from statistics import median

import numpy as np

from blockdraft.bundle.manifest import Costs
from blockdraft.calibration.samples import Sample, for_seconds
from blockdraft.runtime.drafting.networks import ModelDrafter
from blockdraft.runtime.generator import Generator
from blockdraft.runtime.options import Options
from blockdraft.runtime.search.rules import RuleLists
from blockdraft.runtime.search.sequence import Sequence
from blockdraft.runtime.text.prompt import Prompt

_ROWS = (1, 2, 8, 32)
_WIDTHS = [1, 2, 3, 4, 6, 8, 12, 16]
_SOURCE_TOKENS = 2048  # per batch, since each row has to be encoded
_ROUNDS = 15
_DRAFT = 6


def measure_costs(generator: Generator, samples: list[Sample], options: Options, seconds: float) -> Costs:
    """With a source of median length in every row."""
    prompt = generator.prompter.build(
        sorted((sample.source for sample in samples), key=len)[len(samples) // 2], options
    )
    max_rows = max(2, _SOURCE_TOKENS // len(prompt.source_ids))
    max_rows = min(max_rows, generator.gpu.limits.max_batch_size if generator.gpu else max_rows)
    rows, passes, runs = sorted({min(size, max_rows) for size in _ROWS}), [], []
    for count in rows:
        states = generator.verifier.add([prompt.source_ids] * count)
        if generator.bundle.manifest.drafter is not None:
            batch = [Sequence(prompt, options, [], generator.bundle.manifest.model) for _ in states]
            for sequence, encoded in zip(batch, states, strict=True):
                sequence.encoder_states = encoded
            runs.append(_time_drafter(generator, batch))
        passes.append(_time_passes(generator, prompt, count, seconds / len(rows)))
        generator.verifier.reset()
    # More work is never cheaper, whatever the noise says.
    table = np.maximum.accumulate(np.maximum.accumulate(passes, axis=1), axis=0)
    return Costs(rows, _WIDTHS, table.round(4).tolist(), np.round(runs, 4).tolist() or None)


def _time_passes(generator: Generator, prompt: Prompt, rows: int, seconds: float) -> list[float]:
    times: dict[int, list[float]] = defaultdict(list)

    def run(width: int) -> None:
        block = [prompt.rules.start_token or 0] * width
        generator.verifier.score([block] * rows, [0] * rows, [RuleLists([], [])] * rows)

    run(1)  # the first run pays for page faults
    for _ in for_seconds(range(_ROUNDS), seconds):  # widths are interleaved, so that noise affects all alike
        for width in _WIDTHS:
            start = time.perf_counter()
            run(width)
            times[width].append(time.perf_counter() - start)
    return [1000 * median(runs) for runs in times.values()]


def _time_drafter(generator: Generator, batch: list[Sequence]) -> float:
    drafter, times = generator.drafter("model"), []
    assert isinstance(drafter, ModelDrafter)
    for _ in range(5):  # the median leaves out the first, which encodes
        start = time.perf_counter()
        drafts = drafter.draft(batch, [min(_DRAFT, sequence.draft_room + 1) for sequence in batch])
        times.append((time.perf_counter() - start) / drafter.runs(max(1, *map(len, drafts))))
    return 1000 * median(times)
