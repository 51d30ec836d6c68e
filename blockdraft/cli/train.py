import logging
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from blockdraft.cli.flags import (
    checkpoint_flag,
    paired_source,
    reading_flags,
    shared_flags,
    target_field_flag,
)
from blockdraft.cli.help import Command, Section
from blockdraft.files.input_file import InputFile

logger = logging.getLogger(__name__)


@click.command(cls=Command)
@click.argument("bundle")
@click.option(
    "--sources",
    required=True,
    metavar="PATH",
    help="Train on this file of typical inputs, or for Whisper, this folder of recordings.",
)
@click.option("--minutes", type=float, help="Take at most this long in all. The default is 45.")
@click.option("--epochs", type=float, help="Stop after this many epochs if time is left. The default is 40.")
@click.option("--fresh", is_flag=True, help="Start from new weights, not a snapshot or the attached drafter.")
@click.option("--replace", is_flag=True, help="Attach the result even if the attached drafter is better.")
@reading_flags
@Section.FILES.option("--targets", metavar="FILE", help="Read the model's outputs here instead of decoding.")
@target_field_flag
@Section.FILES.option(
    "--work-dir",
    type=click.Path(path_type=Path),
    help="Keep the corpus here instead of in the cache.",
)
@Section.DRAFTING.option(
    "--kind",
    type=click.Choice(["step", "block"]),
    help="Train this kind of drafter. The default is step on a CPU and block on a GPU.",
)
@Section.DRAFTING.option("--block-size", type=int, help="Train for drafts this long. The default is 8.")
@Section.DRAFTING.option("--width", type=int, help="Make the drafter this wide. The default is 128.")
@Section.DRAFTING.option("--layers", type=int, help="Give the drafter this many layers. The default is 3.")
@Section.DRAFTING.option("--own-encoder", is_flag=True, help="Train a copy of the checkpoint's encoder too.")
@checkpoint_flag
@Section.HARDWARE.option(
    "--device", type=click.Choice(["auto", "cpu", "cuda"]), help="Train here. The default prefers a GPU."
)
@shared_flags("source_lang", "target_lang", "pretokenized", "language", "translate", "prompt", "threads")
def train(
    bundle: str, sources: str, targets: str | None, reading: InputFile, target_field: str | None, **flags: Any
) -> None:
    """Train a drafter for a bundle, and attach it. After an interruption, the same command resumes.

    \b
    blockdraft train en-de --sources sentences.txt --minutes 30
    blockdraft train whisper --sources recordings
    """
    started = time.monotonic()
    from blockdraft.training import TrainingOptions, train_drafter  # This imports torch.

    options = TrainingOptions(**{name: value for name, value in flags.items() if value is not None})
    source = replace(reading, path=sources)
    outcome = train_drafter(
        bundle, source, paired_source(source, targets, target_field), options, started=started
    )
    figure = (
        f"{outcome.tokens_per_pass:.2f} tokens a pass on held-out inputs at a block of {options.block_size}"
    )
    if outcome.rival_tokens_per_pass is not None:
        figure += f", against {outcome.rival_tokens_per_pass:.2f} for the drafter that {bundle} had"
    if outcome.attached:
        click.echo(f"Attached the new drafter: {figure}.")
    else:
        click.echo(f"Did not attach the new drafter: {figure}.")
        logger.info("To use it anyway: blockdraft attach %s %s", bundle, outcome.weights)
    if (outcome.copy_tokens_per_pass or 0) > outcome.tokens_per_pass:
        logger.warning(
            "Copying from the source gives %.2f, so --drafter copy is likely to be faster on such text.",
            outcome.copy_tokens_per_pass,
        )
