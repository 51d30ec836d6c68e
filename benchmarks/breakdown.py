"""Where a request's time goes at batch 1, beside the hardware's lower bound (the floor), and its memory.

python -m benchmarks.breakdown BUNDLE multi30k/test_2016_flickr.en --precision int8

A run's floor is the longer of two times: to read its weight matrices once, and to multiply by them. The rates
are the best that PyTorch reaches here, in a large sum and a large product.
"""

import time
from collections import Counter
from collections.abc import Callable
from timeit import repeat
from unittest.mock import patch

import click
import numpy as np
import torch

from benchmarks.memory import peaks
from benchmarks.race import SETTLE_SECONDS, load_on, precision_flag, report
from benchmarks.workload import read_inputs
from blockdraft import Generator, Options
from blockdraft.engines.native.program import NativeGraph
from blockdraft.engines.rows import Row, Tree
from blockdraft.runtime.scoring import Scorer

ENCODER, VERIFIER, DRAFTER, PYTHON = "Encoder", "Verifier passes", "Drafter", "Python"
WIDTHS, _ROUNDS = (1, 5, 9, 16), 5
SIDE = 1536  # of the large product


def machine_rates(precision: str, threads: int) -> tuple[float, float]:
    """Bytes and operations a second."""
    torch.set_num_threads(threads)
    large, square = (
        torch.ones(2**28),
        torch.ones(SIDE, SIDE, dtype=torch.int8 if precision == "int8" else None),
    )
    multiply = torch._int_mm if precision == "int8" else torch.mm
    reading, multiplying = (
        min(repeat(work, number=1, repeat=5)) for work in (large.sum, lambda: multiply(square, square))
    )
    return large.nbytes / reading, 2 * SIDE**3 / multiplying


def floor_of(engine: NativeGraph, bandwidth: float, arithmetic: float) -> Callable[[int], float]:
    """Maps a run's token count to its minimum time in seconds."""
    size, weights = engine.weight_bytes, engine.weight_count
    return lambda tokens: max(size / bandwidth, 2 * weights * tokens / arithmetic)


def passes_over_floor(generator: Generator, text: str, options: Options) -> list[tuple[float, float]]:
    """For each of `WIDTHS`, the median seconds and ratio to the floor, which each round measures anew."""
    prompt, decoder = generator.prompter.build(text, options), generator.runtime.loop.verifier.decoder

    def measure(time_pass: Callable[[int], float], time_drafter: object) -> list[list[np.ndarray]]:
        rounds = []
        for _ in range(_ROUNDS):
            floor = floor_of(decoder, *machine_rates(generator.precision, generator.threads))
            time.sleep(SETTLE_SECONDS)
            times = np.median([list(map(time_pass, WIDTHS)) for _ in range(7)], 0)
            rounds.append([times, times / list(map(floor, WIDTHS))])
        return rounds

    rounds = Scorer(generator).with_timers(prompt.source_ids, prompt.rules, 1, measure)
    return list(zip(*np.median(rounds, 0).tolist(), strict=True))


def profile(
    generator: Generator, texts: list[str], options: Options
) -> tuple[Counter[str], dict[str, list[int]]]:
    """Seconds by part, and the tokens of each of the model's runs."""
    verifier, seconds, tokens = generator.runtime.loop.verifier, Counter[str](), {ENCODER: [], VERIFIER: []}
    parts = {verifier.encoder.program: ENCODER, verifier.decoder.program: VERIFIER}
    add, score = verifier.encode, verifier.score

    def timed(kernels: Callable[..., object], *arguments: object) -> object:
        start, result = time.perf_counter(), kernels(*arguments)
        seconds[parts.get(kernels.__self__, DRAFTER)] += time.perf_counter() - start
        return result

    def counted_add(rows: list[Row]) -> object:
        tokens[ENCODER].append(sum(row.source.length for row in rows))
        return add(rows)

    def counted_score(trees: dict[Row, Tree]) -> object:
        tokens[VERIFIER].append(sum(len(tree.tokens) for tree in trees.values()))
        return score(trees)

    generator.generate(texts[0], options)
    generator.runtime.prepare_drafters(options)
    with (
        patch("blockdraft.engines.native.engine.call", timed),
        patch("blockdraft.engines.native.int4.call", timed),
        patch.multiple(verifier, encode=counted_add, score=counted_score),
    ):
        start = time.perf_counter()
        generator.generate(texts, options)
        seconds[PYTHON] = time.perf_counter() - start - seconds.total()
    return seconds, tokens


@click.command(help=__doc__)
@click.argument("bundle")
@click.argument("inputs")
@click.option("--limit", type=click.IntRange(min=1), default=50, show_default=True)
@click.option("--memory", "with_memory", is_flag=True, help="Also give peak memory, on the first 3 inputs.")
@precision_flag
def main(bundle: str, inputs: str, limit: int, with_memory: bool, precision: str | None) -> None:
    texts, options = read_inputs(inputs)[:limit], Options(raw=True, truncate=True, batch_size=1)
    with load_on("cpu", bundle, None, precision=precision) as generator:
        if not isinstance((model := generator.runtime.loop.verifier).decoder, NativeGraph):
            raise click.ClickException("This measures the fused engine. Build that, and upgrade the bundle.")
        seconds, tokens = profile(generator, texts, options)
        passes = passes_over_floor(generator, texts[0], options)
        memory = peaks(generator, texts[:3]) if with_memory else {}
    bandwidth, arithmetic = machine_rates(generator.precision, generator.threads)
    floors = {}
    for part, engine in {ENCODER: model.encoder, VERIFIER: model.decoder}.items():
        floor = floor_of(engine, bandwidth, arithmetic)
        floors[part] = f"{1000 * sum(map(floor, tokens[part])) / len(texts):,.0f}"
    table = [["", "ms a request", "Share", "Floor"]]
    table += [
        [part, f"{1000 * spent / len(texts):,.1f}", f"{spent / seconds.total():.1%}", floors.get(part, "")]
        for part, spent in seconds.items()
    ]
    click.echo(report(generator, len(texts), 1, table))
    click.echo(
        f"\nThe floor is for {bandwidth / 1e9:.0f} GB and {arithmetic / 1e9:.0f} billion operations a second."
    )
    for width, (taken, ratio) in zip(WIDTHS, passes, strict=True):
        click.echo(f"A pass of {width} takes {1000 * taken:.1f} ms, {ratio:.2f} times its floor.")
    for side, megabytes in memory.items():
        click.echo(f"Peak memory, {side}: {megabytes:,.0f} MB.")


if __name__ == "__main__":
    main()
