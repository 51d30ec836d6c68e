"""The adaptive block size compared with fixed ones, and with a drafter that is always wrong. Batch 1.

python -m benchmarks.adaptive BUNDLE multi30k/test_2016_flickr.en --blocks 4,8,12
"""

from dataclasses import replace
from functools import partial

import click

from benchmarks.peers import Blockdraft, Decoder
from benchmarks.race import device_flag, load_on, precision_flag, race, report
from benchmarks.workload import read_inputs
from blockdraft import Options


class AlwaysWrong:
    """Drafts one rare token over and over."""

    def draft(self, batch: list[object], limits: list[int]) -> list[list[int]]:
        return [[31_999] * limit for limit in limits]


@click.command(help=__doc__)
@click.argument("bundle")
@click.argument("inputs")
@click.option("--limit", type=click.IntRange(min=1), default=50, show_default=True)
@click.option("--blocks", default="", help="Fixed sizes, with commas.")
@click.option("--plain/--no-plain", default=True, help="Plain decoding, and the wrong drafter.")
@click.option("--threads", type=click.IntRange(min=1))
@precision_flag
@device_flag
def main(
    bundle: str,
    inputs: str,
    limit: int,
    blocks: str,
    plain: bool,
    threads: int | None,
    precision: str | None,
    device: str,
) -> None:
    texts, options = read_inputs(inputs)[:limit], Options(raw=True, truncate=True)
    settings = (
        {"Plain": replace(options, drafter="none"), "Always wrong": replace(options, drafter=AlwaysWrong())}
        if plain
        else {}
    )
    settings["Adaptive"] = options
    settings |= {
        f"Block {size}": replace(options, block_size=int(size)) for size in blocks.split(",") if size
    }
    # A generator plans by its recent speed, so the wrong drafter has one of its own.
    load = partial(load_on, device, bundle, threads, precision=precision)
    with load() as generator, load() as other:
        sides: dict[str, Decoder] = {
            name: Blockdraft(other if name == "Always wrong" else generator, setting)
            for name, setting in settings.items()
        }
        records = race(sides, texts, 1)
    baseline, first = next(iter(records.items()))
    table = [["", f"Speed over {baseline.lower()}", "Tokens a pass", "Same ids"]]
    table += [
        [name, record.speed_over(first), record.tokens_per_pass(), record.agreement(first)]
        for name, record in records.items()
    ]
    click.echo(report(generator, len(texts), 1, table))


if __name__ == "__main__":
    main()
