import logging
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from blockdraft.cli.flags import paired_source, reading_flags
from blockdraft.files.input_file import InputFile

logger = logging.getLogger(__name__)


@click.command()
@click.argument("bundle")
@click.option("--sources", required=True, metavar="FILE", help="Text like your inputs.")
@click.option("--targets", metavar="FILE", help="The model's output for each.  [default: generated]")
@reading_flags
@click.option("--target-field", metavar="NAME", help="In --targets, or else in --sources.")
@click.option("--kind", type=click.Choice(["step", "block"]), help="[default: step on a CPU, block on a GPU]")
@click.option("--minutes", type=float, help="For the whole run, preparation included.  [default: 45]")
@click.option("--epochs", type=float, help="Stop sooner, after this many.  [default: 40]")
@click.option("--block-size", type=int, help="The block to train for and to measure at.  [default: 8]")
@click.option("--width", type=int, help="Of the drafter's decoder.  [default: 128]")
@click.option("--layers", type=int, help="Of the drafter's decoder.  [default: 3]")
@click.option(
    "--own-encoder", is_flag=True, help="Train a copy of the verifier's encoder too, as the paper does."
)
@click.option("--checkpoint", help="Where that copy comes from.  [default: the bundle's origin]")
@click.option("--source-lang", metavar="CODE", help="For multilingual models.")
@click.option("--target-lang", metavar="CODE", help="For multilingual models.")
@click.option("--pretokenized", is_flag=True, help="fairseq: the text is split into words already.")
@click.option("--fresh", is_flag=True, help="Neither resume nor continue the attached drafter.")
@click.option("--replace", is_flag=True, help="Attach the result even if the attached drafter is better.")
@click.option("--device", type=click.Choice(["auto", "cpu", "cuda"]), help="[default: auto]")
@click.option("--threads", type=click.IntRange(min=1), help="[default: the cores available]")
@click.option("--work-dir", type=click.Path(path_type=Path), help="For the corpus.  [default: in the cache]")
def train(
    bundle: str, sources: str, targets: str | None, reading: InputFile, target_field: str | None, **flags: Any
) -> None:
    """Train a drafter for a bundle, and attach it. After an interruption, the same command resumes.

    \b
    blockdraft train en-de --sources sentences.txt --minutes 30
    """
    started = time.monotonic()
    from blockdraft.training import TrainingOptions, train_drafter  # imports torch

    options = TrainingOptions(**{name: value for name, value in flags.items() if value is not None})
    source = replace(reading, path=sources)
    outcome = train_drafter(
        bundle, source, paired_source(source, targets, target_field), options, started=started
    )
    figure = (
        f"{outcome.tokens_per_pass:.2f} tokens a pass on held-out text at a block of {options.block_size}"
    )
    if outcome.rival_tokens_per_pass is not None:
        figure += f", against {outcome.rival_tokens_per_pass:.2f} for the drafter that {bundle} had"
    if outcome.attached:
        click.echo(f"Attached the new drafter: {figure}.")
    else:
        click.echo(f"Did not attach the new drafter: {figure}.")
        logger.info("To use it anyway: blockdraft attach %s %s", bundle, outcome.weights)
    if outcome.copy_tokens_per_pass > outcome.tokens_per_pass:
        logger.warning(
            "Copying from the source gives %.2f, so --drafter copy is likely to be faster on such text.",
            outcome.copy_tokens_per_pass,
        )
