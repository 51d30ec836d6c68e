"""What a translator's default changes beside --raw: quality, warnings and time.

python -m benchmarks.checks BUNDLE wmt/newstest2013.en-de.en wmt/newstest2013.en-de.de
"""

import random
import time
from collections import Counter
from statistics import median

import click
from sacrebleu import corpus_chrf

from benchmarks.workload import read_inputs
from blockdraft import Generator, Options


def seconds_in_turn(generator: Generator, texts: list[str], sides: list[Options]) -> list[list[float]]:
    """Give each text to each side. The order is random, since the planner learns from the side before."""
    times: list[list[float]] = [[] for _ in sides]
    rng = random.Random(0)
    for text in texts:
        for side in rng.sample(range(len(sides)), len(sides)):
            start = time.perf_counter()
            generator.generate(text, sides[side])
            times[side].append(time.perf_counter() - start)
    return times


@click.command(help=__doc__)
@click.argument("bundle")
@click.argument("sources")
@click.argument("references")
@click.option("--limit", type=int)
@click.option("--timed", default=100, help="Time this many lines that the default leaves as they are.")
@click.option("--threads", type=int)
def main(
    bundle: str, sources: str, references: str, limit: int | None, timed: int, threads: int | None
) -> None:
    texts, wanted = read_inputs(sources)[:limit], read_inputs(references)[:limit]
    with Generator.load(bundle, threads=threads) as generator:
        raw, default = (generator.generate(texts, Options(raw=each, batch_size=32)) for each in (True, False))
        for name, results in (("raw", raw), ("default", default)):
            chrf = corpus_chrf([result.text for result in results], [wanted]).score
            kinds = Counter(kind for result in results for kind in {*result.warning_kinds})
            warned = sum(bool(result.warnings) for result in results)
            click.echo(f"{name}: chrF {chrf:.2f}; {warned} of {len(texts)} lines warn: {dict(kinds)}")
        same = [text for text, one, other in zip(texts, raw, default, strict=True) if one.text == other.text]
        click.echo(f"{len(same)} lines have the model's own output.")
        if timed:
            plain, checked = seconds_in_turn(generator, same[:timed], [Options(raw=True), Options()])
            middle = median(one / other for one, other in zip(checked, plain, strict=True))
            click.echo(
                f"Their time over raw: {sum(checked) / sum(plain):.3f} in all, {middle:.3f} at the median."
            )


if __name__ == "__main__":
    main()
