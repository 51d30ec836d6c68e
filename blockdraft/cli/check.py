import sys
from dataclasses import replace
from pathlib import Path

import click

from blockdraft.cli.flags import (
    Loader,
    checkpoint_flag,
    decoding_flags,
    input_flag,
    limit_flag,
    reading_flags,
    texts_argument,
)
from blockdraft.cli.help import Command
from blockdraft.cli.progress import with_progress
from blockdraft.files.input_file import InputFile
from blockdraft.files.reader import read_texts
from blockdraft.options import Options
from blockdraft.text.sentences import has_words


@click.command(cls=Command)
@click.argument("bundle", type=click.Path(path_type=Path))
@texts_argument
@input_flag(help="Check the inputs in this file instead of two built-in sentences.")
@reading_flags
@limit_flag
@checkpoint_flag
@decoding_flags()
def check(
    bundle: Path,
    texts: tuple[str, ...],
    input_path: str | None,
    reading: InputFile,
    limit: int | None,
    checkpoint: str | None,
    options: Options,
    load: Loader,
) -> None:
    """Compare a bundle's output with its checkpoint's in transformers, token by token.

    Each input is decoded with and without drafting, alone and in a batch. The exit status is 1 if any
    output differs other than at a numerical tie.

    \b
    blockdraft check en-de -i sentences.txt
    """
    if options.beta > 1 or options.preset:
        raise click.UsageError(
            "--beta above 1, like --preset, changes the output on purpose. Leave it out to check."
        )
    if options.split_sentences or options.protect:
        raise click.UsageError(
            "`check` compares inputs as they are. Leave out --split-sentences and --protect."
        )
    if options.samples and options.seed is None:
        options = replace(options, seed=0)
    lines = [*texts, *(read_texts(replace(reading, path=input_path), limit) if input_path else [])]
    with load(bundle) as generator:
        from blockdraft.export.checks import parity  # This imports torch.
        from blockdraft.export.precision import instrumented, ranges

        if not lines:
            lines, options = list(parity.SAMPLES), parity.sample_options(generator.bundle.manifest, options)
        settings = {
            f"drafter {drafter}, batch {size}": replace(options, drafter=drafter, batch_size=size)
            for drafter in ("none", options.drafter)
            for size in (1, options.batch_size)
        }
        origin = parity.load_origin(generator.bundle, checkpoint)
        findings = []
        for finding in parity.compare(generator, origin, lines, settings, with_progress):
            tie = "a numerical tie: " if finding.is_tie else ""
            click.echo(f"Line {finding.line} ({finding.setting}): {tie}{finding.message}")
            findings.append(finding)
        peak = None
        if generator.precision == "fp16":
            faulty = {finding.line for finding in findings if finding.setting == "input"}
            if usable := [
                text for line, text in enumerate(lines, 1) if has_words(text) and line not in faulty
            ]:
                peak = ranges.highest_peak(
                    generator.bundle, instrumented.decoded_examples(generator, usable, options)
                )
                click.echo(f"{'No overflow' if peak.is_safe else 'Risk of overflow'}: {peak}.")
    failed = {finding.line for finding in findings if not finding.is_tie}
    tied = {finding.line for finding in findings} - failed
    total = sum(map(has_words, lines))
    click.echo(
        f"{total - len(failed) - len(tied)} of {total} inputs match {origin.name} exactly, "
        f"{len(tied)} differ at a numerical tie, {len(failed)} differ ({'; '.join(settings)})."
    )
    if failed or (peak and not peak.is_safe):
        sys.exit(1)
