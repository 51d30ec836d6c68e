"""Blockdraft compared with CTranslate2 and transformers: one process, each input given to every side in turn.

python -m benchmarks.compare facebook/bart-large-cnn cnndm/articles.jsonl --limit 20
"""

from dataclasses import replace

import click
import numpy as np

from benchmarks.peers import Blockdraft, CTranslate2, Decoder, Transformers
from benchmarks.race import Record, device_flag, load_on, race, report
from benchmarks.workload import read_inputs
from blockdraft import Options
from blockdraft.export.checks.parity import load_origin

BASELINE = "CTranslate2"


def table(records: dict[str, Record], reference: str) -> list[list[str]]:
    rows = [
        ["", "Median ms", "p95 ms", f"Speed over {BASELINE}", "Tokens a pass", f"Same ids as {reference}"]
    ]
    for name, record in records.items():
        times = [f"{ms:,.0f}" for ms in np.percentile(record.seconds, [50, 95]) * 1000]
        rows.append(
            [
                name,
                *times,
                record.speed_over(records[BASELINE]),
                record.tokens_per_pass(),
                record.agreement(records[reference]),
            ]
        )
    return rows


@click.command(help=__doc__)
@click.argument("checkpoint")
@click.argument("inputs")
@click.option("--task")
@click.option("--limit", type=click.IntRange(min=1), default=30, show_default=True)
@click.option("--skip", type=click.IntRange(min=0), default=0, help="Start after this many inputs.")
@click.option("--batch-size", type=click.IntRange(min=1), default=1, show_default=True)
@click.option("--threads", type=click.IntRange(min=1))
@device_flag
@click.option("--transformers/--no-transformers", default=True)
def main(
    checkpoint: str,
    inputs: str,
    task: str | None,
    limit: int,
    skip: int,
    batch_size: int,
    threads: int | None,
    device: str,
    transformers: bool,
) -> None:
    texts = read_inputs(inputs)[skip : skip + limit]
    options = Options(raw=True, truncate=True, batch_size=batch_size)
    with load_on(device, checkpoint, threads, task) as generator:
        loaded = load_origin(generator.bundle)
        sides: dict[str, Decoder] = {
            "Blockdraft, copy drafter": Blockdraft(generator, replace(options, drafter="copy")),
            "Blockdraft, plain": Blockdraft(generator, replace(options, drafter="none")),
            BASELINE: CTranslate2(loaded, generator, options),
        }
        if transformers:
            sides["transformers"] = Transformers(loaded, generator, options)
        records = race(sides, texts, batch_size)
    rows = table(records, "transformers" if transformers else BASELINE)
    click.echo(report(generator, len(texts), batch_size, rows))


if __name__ == "__main__":
    main()
