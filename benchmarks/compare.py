"""Blockdraft beside CTranslate2 and transformers: one process, each input given to every side in turn.

python -m benchmarks.compare facebook/bart-large-cnn cnndm/articles.jsonl --limit 20
"""

import time
from dataclasses import dataclass, field, replace
from importlib.metadata import version

import click
import numpy as np

from benchmarks.peers import Blockdraft, CTranslate2, Decoder, Output, Transformers
from benchmarks.workload import cpu_name, read_inputs
from blockdraft import Generator, Options
from blockdraft.cli.lines import with_progress
from blockdraft.export.parity import load_origin
from blockdraft.runtime.models import cache_folder

SETTLE_SECONDS = 0.05  # lets one side's spinning threads fall asleep before the next is timed
BASELINE = "CTranslate2"


@dataclass
class Record:
    seconds: list[float] = field(default_factory=list)  # for each batch
    outputs: list[Output] = field(default_factory=list)


def race(sides: dict[str, Decoder], batches: list[list[str]]) -> dict[str, Record]:
    records, names = {name: Record() for name in sides}, list(sides)
    for decode in sides.values():
        decode(batches[0])  # warm-up
    for index, batch in enumerate(with_progress(batches)):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            time.sleep(SETTLE_SECONDS)
            start = time.perf_counter()
            records[name].outputs += sides[name](batch)
            records[name].seconds.append(time.perf_counter() - start)
    return records


def table(records: dict[str, Record], truth: str) -> str:
    lines = [f"| | Median ms | p95 ms | Speed over {BASELINE} | Tokens a pass | Same ids as {truth} |"]
    lines.append("| --- " * 6 + "|")
    for name, it in records.items():
        median, p95 = np.percentile(it.seconds, [50, 95]) * 1000
        speed = sum(records[BASELINE].seconds) / sum(it.seconds)
        passes = sum(output.passes for output in it.outputs)
        per_pass = f"{sum(output.tokens for output in it.outputs) / passes:.2f}" if passes else ""
        same = sum(
            a.token_ids == b.token_ids for a, b in zip(it.outputs, records[truth].outputs, strict=True)
        )
        cells = (
            name,
            f"{median:,.0f}",
            f"{p95:,.0f}",
            f"{speed:.2f}x",
            per_pass,
            f"{same} of {len(it.outputs)}",
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


@click.command(help=__doc__)
@click.argument("checkpoint")
@click.argument("inputs")
@click.option("--task")
@click.option("--limit", type=click.IntRange(min=1), default=30, show_default=True)
@click.option("--skip", type=click.IntRange(min=0), default=0, help="Start after this many inputs.")
@click.option("--batch-size", type=click.IntRange(min=1), default=1, show_default=True)
@click.option("--threads", type=click.IntRange(min=1))
@click.option("--transformers/--no-transformers", default=True)
def main(
    checkpoint: str,
    inputs: str,
    task: str | None,
    limit: int,
    skip: int,
    batch_size: int,
    threads: int | None,
    transformers: bool,
) -> None:
    texts = read_inputs(inputs)[skip : skip + limit]
    options = Options(truncate=True, batch_size=batch_size)
    with Generator.load(checkpoint, task=task, threads=threads) as generator:
        manifest, threads = generator.bundle.manifest, generator.threads
        loaded = load_origin(generator.bundle)
        converted = cache_folder() / "ctranslate2" / manifest.precisions["fp32"].weights.xxh3
        sides: dict[str, Decoder] = {
            "Blockdraft, copy drafter": Blockdraft(generator, replace(options, drafter="copy")),
            "Blockdraft, plain": Blockdraft(generator, replace(options, drafter="none")),
            BASELINE: CTranslate2(loaded, manifest, options, threads, converted),
        }
        if transformers:
            sides["transformers"] = Transformers(loaded, manifest, options, threads)
        records = race(sides, [texts[at : at + batch_size] for at in range(0, len(texts), batch_size)])
    packages = ("onnxruntime", "ctranslate2", "transformers", "torch")
    click.echo(
        f"{checkpoint}, {len(texts)} inputs, FP32, batch {batch_size}, {threads} threads, {cpu_name()}"
    )
    click.echo(", ".join(f"{name} {version(name)}" for name in packages) + "\n")
    click.echo(table(records, "transformers" if transformers else BASELINE))


if __name__ == "__main__":
    main()
