"""Where the time of a request goes at batch 1, compared with the hardware's lower bound (the floor).

python -m benchmarks.breakdown BUNDLE multi30k/test_2016_flickr.en --precision int8

A run's floor is the longer of two times: to read its weight matrices once, and to multiply by them. The rates
are the best that PyTorch reaches here, in a large sum and a large product.
"""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from timeit import repeat
from unittest.mock import patch

import click
import onnx
import torch

from benchmarks.race import load_on, precision_flag, report
from benchmarks.workload import read_inputs
from blockdraft import Generator, Options
from blockdraft.engines.onnx_runtime import OnnxRuntimeEngine
from blockdraft.runtime.model.tree import BatchRow, Tree

ENCODER, VERIFIER, DRAFTER, PYTHON = "Encoder", "Verifier passes", "Drafter", "Python"
SHORT, LONG = 16, 512  # output tokens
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
        min(repeat(work, number=1, repeat=10)) for work in (large.sum, lambda: multiply(square, square))
    )
    return large.nbytes / reading, 2 * SIDE**3 / multiplying


def floor_of(graph: Path, bandwidth: float, arithmetic: float) -> Callable[[int], float]:
    """Maps a run's token count to its minimum time in seconds."""
    body = onnx.load(graph, load_external_data=False).graph
    names = {node.input[1] for node in body.node if node.op_type in ("Gemm", "MatMulIntegerToFloat")}
    matrices = [tensor for tensor in body.initializer if tensor.name in names]
    weights = sum(math.prod(matrix.dims) for matrix in matrices)
    size = sum(
        math.prod(matrix.dims) * onnx.helper.tensor_dtype_to_np_dtype(matrix.data_type).itemsize
        for matrix in matrices
    )
    return lambda tokens: max(size / bandwidth, 2 * weights * tokens / arithmetic)


def profile(
    generator: Generator, texts: list[str], options: Options
) -> tuple[Counter[str], dict[str, list[int]]]:
    """Seconds by part, and the tokens of each of the model's runs."""
    verifier, seconds, tokens = generator.verifier, Counter[str](), {ENCODER: [], VERIFIER: []}
    parts = {verifier.model.encoder: ENCODER, verifier.model.decoder: VERIFIER}
    run, add, score = OnnxRuntimeEngine.run, verifier.add, verifier.score

    def timed(engine: OnnxRuntimeEngine) -> None:
        start = time.perf_counter()
        run(engine)
        seconds[parts.get(engine, DRAFTER)] += time.perf_counter() - start

    def counted_add(rows: list[BatchRow]) -> object:
        tokens[ENCODER].append(sum(len(row.source_ids) for row in rows))
        return add(rows)

    def counted_score(trees: dict[BatchRow, Tree]) -> object:
        tokens[VERIFIER].append(sum(len(tree.tokens) for tree in trees.values()))
        return score(trees)

    generator.generate(texts[0], options)
    with (
        patch.object(OnnxRuntimeEngine, "run", timed),
        patch.multiple(verifier, add=counted_add, score=counted_score),
    ):
        start = time.perf_counter()
        generator.generate(texts, options)
        seconds[PYTHON] = time.perf_counter() - start - seconds.total()
    return seconds, tokens


def long_over_short(generator: Generator, text: str, options: Options) -> float:
    """Ratio of per-token times in plain decoding, without the first token, which waits for the encoder."""

    def seconds_per_token(length: int) -> float:
        fixed = replace(options, drafter="none", min_new_tokens=length, max_new_tokens=length)
        starts = []
        with patch.object(generator.scheduler, "on_step", lambda rows: starts.append(time.perf_counter())):
            generator.generate(text, fixed)
        return (starts[-1] - starts[1]) / (len(starts) - 2)

    before, long, after = (
        [seconds_per_token(SHORT) for _ in range(4)],
        seconds_per_token(LONG),
        [seconds_per_token(SHORT) for _ in range(4)],
    )
    return long / (sum(before + after) / 8)


@click.command(help=__doc__)
@click.argument("bundle")
@click.argument("inputs")
@click.option("--limit", type=click.IntRange(min=1), default=50, show_default=True)
@click.option("--long", "with_long", is_flag=True, help=f"Also time a token of {LONG} beside one of {SHORT}.")
@precision_flag
def main(bundle: str, inputs: str, limit: int, with_long: bool, precision: str | None) -> None:
    texts, options = read_inputs(inputs)[:limit], Options(truncate=True, batch_size=1)
    with load_on("cpu", bundle, None, precision=precision) as generator:
        seconds, tokens = profile(generator, texts, options)
        growth = long_over_short(generator, texts[0], options) if with_long else None
    bandwidth, arithmetic = machine_rates(generator.precision, generator.threads)
    graphs, floors = generator.bundle.manifest.precisions[generator.precision], {}
    for part, graph in {ENCODER: graphs.encoder, VERIFIER: graphs.decoder}.items():
        floor = floor_of(generator.bundle.folder / graph.name, bandwidth, arithmetic)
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
    if growth:
        click.echo(f"A token of {LONG} takes {growth:.2f}x the time of a token of {SHORT}.")


if __name__ == "__main__":
    main()
