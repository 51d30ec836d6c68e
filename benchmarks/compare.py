"""Any model on any text, beside CTranslate2 and transformers. Each input is given to every side in turn.

python -m benchmarks.compare facebook/bart-large-cnn cnndm/articles.jsonl --limit 20

Each --options adds a side, such as '{"block_size": 8, "beta": 3, "tau": 1}'.
"""

import json
from contextlib import ExitStack
from dataclasses import replace

import click
import numpy as np

from benchmarks.peers import Blockdraft, CTranslate2, Decoder, Transformers
from benchmarks.race import Record, device_flag, load_on, precision_flag, race, report
from benchmarks.workload import read_inputs
from blockdraft import Options
from blockdraft.export.checks.parity import load_origin

BASELINE, PLAIN = "CTranslate2", "Blockdraft, plain"


def table(records: dict[str, Record], truth: str, references: list[str]) -> list[list[str]]:
    header = ["", "Median ms", "p95 ms", f"Speed over {BASELINE}", "Tokens a pass", f"Same ids as {truth}"]
    rows = [header + ["BLEU"] * bool(references)]
    for name, record in records.items():
        times = [f"{ms:,.0f}" for ms in np.percentile(record.seconds, [50, 95]) * 1000]
        speed, same = record.speed_over(records[BASELINE]), record.agreement(records[truth])
        rows.append([name, *times, speed, record.tokens_per_pass(), same])
        rows[-1] += [record.bleu(references)] if references else []
    return rows


@click.command(help=__doc__)
@click.argument("model")
@click.argument("inputs")
@click.option("--task")
@click.option("--references", help="Score each side's BLEU against these.")
@click.option("--options", "others", multiple=True, help="Fields of `Options`, as JSON.")
@click.option("--limit", type=click.IntRange(min=1), default=30, show_default=True)
@click.option("--batch-size", type=click.IntRange(min=1), default=1, show_default=True)
@click.option("--threads", type=click.IntRange(min=1))
@device_flag
@precision_flag
@click.option("--transformers/--no-transformers", default=True, help="It has no side in INT8.")
def main(
    model: str,
    inputs: str,
    task: str | None,
    references: str | None,
    others: tuple[str, ...],
    limit: int,
    batch_size: int,
    threads: int | None,
    device: str,
    precision: str | None,
    transformers: bool,
) -> None:
    texts, options = read_inputs(inputs)[:limit], Options(raw=True, truncate=True, batch_size=batch_size)
    with load_on(device, model, threads, task, precision) as generator, ExitStack() as stack:
        loaded = load_origin(generator.bundle)
        sides: dict[str, Decoder] = {
            BASELINE: CTranslate2(stack, loaded, generator, options),
            PLAIN: Blockdraft(generator, replace(options, drafter="none")),
            "Blockdraft": Blockdraft(generator, options),
        }
        sides |= {other: Blockdraft(generator, replace(options, **json.loads(other))) for other in others}
        if transformers and precision != "int8":
            sides["transformers"] = Transformers(loaded, generator, options)
        records = race(sides, texts, batch_size)
    wanted = read_inputs(references)[:limit] if references else []
    rows = table(records, "transformers" if "transformers" in records else PLAIN, wanted)
    click.echo(report(generator, len(texts), batch_size, rows))


if __name__ == "__main__":
    main()
