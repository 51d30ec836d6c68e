"""Whether a paragraph's sentences are drafted when that pays: the default beside fixed choices.

python -m benchmarks.paragraphs BUNDLE multi30k/val.en
"""

import click

from benchmarks.checks import seconds_in_turn
from benchmarks.workload import read_inputs
from blockdraft import Generator, Options

SIDES = {
    "plain": Options(drafter="none"),
    "default": Options(),
    "INT8 drafter, block 2": Options(drafter="int8", block_size=2),
    "one sentence at a time": Options(batch_size=1),
}


@click.command(help=__doc__)
@click.argument("bundle")
@click.argument("inputs")
@click.option("--paragraphs", default=10, help="Time this many of each length.")
@click.option("--sentences", default="2,3,5")
def main(bundle: str, inputs: str, paragraphs: int, sentences: str) -> None:
    lines = read_inputs(inputs)
    click.echo(f"| Sentences | {' | '.join(SIDES)} |")
    with Generator.load(bundle) as generator:
        generator.generate(lines[0], SIDES["INT8 drafter, block 2"])  # This packs its weights.
        for count in map(int, sentences.split(",")):
            texts = [" ".join(lines[start : start + count]) for start in range(0, count * paragraphs, count)]
            totals = [sum(times) for times in seconds_in_turn(generator, texts, list(SIDES.values()))]
            click.echo(f"| {count} | {' | '.join(f'{totals[0] / total:.2f}x' for total in totals)} |")


if __name__ == "__main__":
    main()
