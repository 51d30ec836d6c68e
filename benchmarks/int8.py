"""INT8 compared with FP32: BLEU, and how often drafting in a batch changes INT8's own output.

python -m benchmarks.int8 BUNDLE wmt/newstest2013.en-de.en wmt/newstest2013.en-de.de
"""

import click
from sacrebleu import BLEU

from benchmarks.workload import read_inputs
from blockdraft import Generator, Options


@click.command(help=__doc__)
@click.argument("bundle")
@click.argument("sources")
@click.argument("references")
@click.option("--limit", type=click.IntRange(min=1), default=500, show_default=True, help="Lines for BLEU.")
@click.option("--alone", type=click.IntRange(min=1), default=200, show_default=True, help="Lines at batch 1.")
@click.option("--threads", type=click.IntRange(min=1))
def main(bundle: str, sources: str, references: str, limit: int, alone: int, threads: int | None) -> None:
    texts, targets = read_inputs(sources)[:limit], read_inputs(references)[:limit]
    for precision in ("fp32", "int8"):
        with Generator.load(bundle, backend="cpu", precision=precision, threads=threads) as generator:
            outputs = [result.text for result in generator.generate(texts, Options(raw=True, batch_size=32))]
            click.echo(
                f"{precision}: BLEU {BLEU().corpus_score(outputs, [targets]).score:.2f} on {len(texts)} lines"
            )
            if precision == "int8":
                plain = generator.generate(texts[:alone], Options(raw=True, drafter="none", batch_size=1))
                drafted = generator.generate(texts[:alone], Options(raw=True, block_size=4, batch_size=8))
                same = sum(a.token_ids == b.token_ids for a, b in zip(plain, drafted, strict=True))
                click.echo(f"Drafted at batch 8 equals plain at batch 1 on {same} of {len(plain)} lines")


if __name__ == "__main__":
    main()
