"""Timing the verifier by batch size and block width, and the bundle's drafter by batch size."""

from collections.abc import Callable
from statistics import median

import numpy as np

from blockdraft.bundle.manifest import Costs
from blockdraft.calibration.samples import Sample, for_seconds
from blockdraft.engines.rows import Source
from blockdraft.generator import Generator
from blockdraft.options import Options
from blockdraft.runtime.scoring import Scorer

_ROWS = (1, 2, 8, 32)
_WIDTHS = [1, 2, 3, 4, 6, 8, 12, 16]
_SOURCE_TOKENS = 2048  # A batch holds at most this many, since each row has to be encoded.
_ROUNDS = 15


def measure_costs(generator: Generator, samples: list[Sample], options: Options, seconds: float) -> Costs:
    """Time the verifier and the drafter, with a source of median length in every row."""
    if (manifest := generator.bundle.manifest).speech:  # Every window costs the same.
        source = Source.of_probe([1], manifest)
    else:
        text = sorted((sample.source for sample in samples), key=len)[len(samples) // 2]
        source = Source.of_ids(generator.prompter.build(text, options).source_ids)
    max_rows = min(max(2, _SOURCE_TOKENS // source.length), generator.runtime.capabilities.max_rows)
    rows, passes, runs = sorted({min(size, max_rows) for size in _ROWS}), [], []

    def measure(time_pass: Callable[[int], float], time_drafter: Callable[[], float]) -> None:
        if generator.bundle.manifest.drafter is not None:
            runs.append(1000 * median(time_drafter() for _ in range(5)))
        time_pass(1)  # The first pass pays for page faults.
        # Widths are interleaved, so that noise affects all alike.
        rounds = [list(map(time_pass, _WIDTHS)) for _ in for_seconds(range(_ROUNDS), seconds / len(rows))]
        passes.append(1000 * np.median(rounds, axis=0))

    for count in rows:
        Scorer(generator).with_timers(source, generator.prompter.rules(options), count, measure)
    # More work is never cheaper, whatever the noise says.
    table = np.maximum.accumulate(np.maximum.accumulate(passes, axis=1), axis=0)
    return Costs(rows, _WIDTHS, table.round(4).tolist(), np.round(runs, 4).tolist() or None)
