import sys
from dataclasses import replace
from pathlib import Path

import click

from blockdraft.cli.flags import Loader, decoding_flags, input_flag, reading_flags
from blockdraft.cli.progress import with_progress
from blockdraft.files.reader import read_texts
from blockdraft.files.source import Source
from blockdraft.runtime.options import Options
from blockdraft.runtime.text.sentences import has_words


@click.command()
@click.argument("bundle", type=click.Path(path_type=Path))
@click.argument("texts", nargs=-1, metavar="[TEXT]...")
@input_flag(help="One input a line.  [default: two built-in sentences]")
@reading_flags
@click.option("--limit", type=click.IntRange(min=1), help="Use only the first lines of the file.")
@click.option("--checkpoint", help="[default: the one that the bundle was exported from]")
@decoding_flags()
def check(
    bundle: Path,
    texts: tuple[str, ...],
    input_path: str | None,
    reading: Source,
    limit: int | None,
    checkpoint: str | None,
    options: Options,
    load: Loader,
) -> None:
    """Compare a bundle's output with its checkpoint's in transformers, token by token.

    Each input is decoded with and without drafting, alone and in a batch. The exit status is 1 if any
    output differs other than at a tie.

    \b
    blockdraft check en-de -i sentences.txt
    """
    if options.beta > 1 or options.preset:
        raise click.UsageError(
            "--beta above 1, like --preset, departs from the checkpoint on purpose. Leave it out to check."
        )
    if options.split_sentences:
        raise click.UsageError("`check` compares whole inputs. Leave out --split-sentences.")
    lines = [*texts, *(read_texts(replace(reading, path=input_path), limit) if input_path else [])]
    with load(bundle) as generator:
        from blockdraft.export.checks import parity  # imports torch
        from blockdraft.export.precision import probes, ranges

        if not lines:
            lines, options = list(parity.SAMPLES), parity.sample_options(generator.bundle.manifest, options)
        settings = {
            f"drafter {drafter}, batch {size}": replace(options, drafter=drafter, batch_size=size)
            for drafter in ("none", options.drafter)
            for size in (1, options.batch_size)
        }
        origin = parity.load_origin(generator.bundle, checkpoint)
        findings = []
        for it in parity.compare(generator, origin, lines, settings, with_progress):
            click.echo(f"Line {it.line} ({it.setting}): {'a tie: ' if it.is_tie else ''}{it.message}")
            findings.append(it)
        peak = None
        if generator.precision == "fp16":
            faulty = {it.line for it in findings if it.setting == "input"}
            if usable := [it for line, it in enumerate(lines, 1) if has_words(it) and line not in faulty]:
                peak = ranges.highest_peak(
                    generator.bundle, probes.decoded_examples(generator, usable, options)
                )
                click.echo(f"{'No overflow' if peak.is_safe else 'Risk of overflow'}: {peak}.")
    failed = {it.line for it in findings if not it.is_tie}
    tied = {it.line for it in findings} - failed
    total = sum(map(has_words, lines))
    click.echo(
        f"{total - len(failed) - len(tied)} of {total} inputs match {origin.name} exactly, "
        f"{len(tied)} part at a tie and {len(failed)} fail ({'; '.join(settings)})."
    )
    if failed or (peak and not peak.is_safe):
        sys.exit(1)
