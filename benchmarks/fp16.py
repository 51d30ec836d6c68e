"""FP16 compared with FP32: how often they choose the same next token, and how near FP16 comes to overflow.

python -m benchmarks.fp16 BUNDLE cnndm/articles.jsonl wmt/newstest2013.en-de.en

The bundle needs both precisions. FP32 decodes each input, and both are then forced along its output.
"""

import click

from benchmarks.workload import read_inputs
from blockdraft import Generator, Options
from blockdraft.calibration.fidelity import forced_choices
from blockdraft.export.precision.instrumented import decoded_examples
from blockdraft.export.precision.ranges import highest_peak


@click.command(help=__doc__)
@click.argument("bundle")
@click.argument("inputs", nargs=-1, required=True)
@click.option("--limit", type=click.IntRange(min=1), default=8, show_default=True, help="Of each file.")
@click.option("--backend", default="cpu", show_default=True, help="For FP16.")
@click.option("--threads", type=click.IntRange(min=1))
def main(bundle: str, inputs: tuple[str, ...], limit: int, backend: str, threads: int | None) -> None:
    texts = [text for name in inputs for text in read_inputs(name)[:limit]]
    with Generator.load(bundle, backend="cpu", precision="fp32", threads=threads) as generator:
        examples = decoded_examples(generator, texts, Options(raw=True, drafter="copy", max_new_tokens=100))
        expected = forced_choices(generator, examples)
    with Generator.load(bundle, backend=backend, precision="fp16", threads=threads) as generator:
        same = sum(a == b for a, b in zip(forced_choices(generator, examples), expected, strict=True))
    longest = max(len(source) for source, _ in examples)
    click.echo(
        f"{same} of {len(expected)} tokens agree ({same / len(expected):.2%}), on sources of up to {longest}."
    )
    click.echo(f"On them {highest_peak(generator.bundle, examples)}.")


if __name__ == "__main__":
    main()
