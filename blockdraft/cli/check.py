import logging
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from blockdraft.cli.flags import (
    Loader,
    checkpoint_flag,
    decoding_flags,
    input_flag,
    limit_flag,
    not_files,
    reading_flags,
    require_input,
)
from blockdraft.cli.help import Command
from blockdraft.cli.progress import with_progress
from blockdraft.errors import InputError
from blockdraft.files.input_file import InputFile
from blockdraft.files.reader import read_texts
from blockdraft.files.recordings import list_recordings
from blockdraft.options import Options
from blockdraft.text.sentences import has_words

if TYPE_CHECKING:
    from blockdraft.speech.audio import Samples

logger = logging.getLogger(__name__)

_MAX_WINDOWS = 200  # Windows are held in memory, at 2 MB each.


@click.command(cls=Command)
@click.argument("bundle", type=click.Path(path_type=Path))
@click.argument("inputs", nargs=-1, metavar="[TEXT|AUDIO]...")
@input_flag(help="Check the inputs in this file or folder instead of two built-in sentences or sounds.")
@reading_flags
@limit_flag
@checkpoint_flag
@decoding_flags(without=["word_timestamps"])
def check(
    bundle: Path,
    inputs: tuple[str, ...],
    input_path: str | None,
    reading: InputFile,
    limit: int | None,
    checkpoint: str | None,
    options: Options,
    load: Loader,
) -> None:
    """Compare a bundle's output with its checkpoint's in transformers, token by token.

    Each input is decoded with and without drafting, alone and in a batch. For Whisper, an input is one
    window of a recording. The exit status is 1 if any output differs other than at a numerical tie.

    \b
    blockdraft check en-de -i sentences.txt
    blockdraft check whisper meeting.mp3 --num-beams 5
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
    require_input(input_path)
    with load(bundle) as generator:
        from blockdraft.export.checks import parity  # This imports torch.
        from blockdraft.export.precision import instrumented, ranges
        from blockdraft.timing import built_in_sounds

        manifest, options, unreadable = generator.bundle.manifest, replace(options, raw=True), 0
        named: dict[str, Any]
        if not (inputs or input_path):
            built_in: list[Any] = list(parity.SAMPLES)
            built_in, options = (
                built_in_sounds(options)
                if manifest.speech
                else (built_in, parity.sample_options(manifest, options))
            )
            named = _numbered("Sound" if manifest.speech else "Line", built_in)
        elif manifest.speech:
            paths = list_recordings([*inputs, *([input_path] if input_path else [])])
            named, unreadable = _read_windows(paths, generator.speech.whisper.window, limit)
        else:
            context = click.get_current_context()
            lines = [*not_files(context, context.command.params[1], inputs)]
            lines += read_texts(replace(reading, path=input_path), limit) if input_path else []
            named = _numbered("Line", lines)
        settings = {
            f"drafter {drafter}, batch {size}": replace(options, drafter=drafter, batch_size=size)
            for drafter in ("none", options.drafter)
            for size in (1, options.batch_size)
        }
        origin = parity.load_origin(generator.bundle, checkpoint)
        places, given, findings = list(named), list[Any](named.values()), []
        compare = parity.compare_windows if manifest.speech else parity.compare
        for finding in compare(generator, origin, given, settings, with_progress):
            tie = "a numerical tie: " if finding.is_tie else ""
            click.echo(f"{places[finding.line - 1]} ({finding.setting}): {tie}{finding.message}")
            findings.append(finding)
        counted = {line: each for line, each in enumerate(given, 1) if manifest.speech or has_words(each)}
        peak, faulty = None, {finding.line for finding in findings if finding.setting == "input"}
        usable = [each for line, each in counted.items() if line not in faulty]
        if generator.precision == "fp16" and usable:
            peak = ranges.highest_peak(
                generator.bundle, instrumented.decoded_examples(generator, usable, options)
            )
            click.echo(f"{'No overflow' if peak.is_safe else 'Risk of overflow'}: {peak}.")
    failed = {finding.line for finding in findings if not finding.is_tie}
    tied = {finding.line for finding in findings} - failed
    click.echo(
        f"{len(counted) - len(failed) - len(tied)} of {len(counted)} inputs match {origin.name} exactly, "
        f"{len(tied)} differ at a numerical tie, {len(failed)} differ ({'; '.join(settings)})."
    )
    if failed or unreadable or (peak and not peak.is_safe):
        sys.exit(1)


def _numbered(noun: str, inputs: list[Any]) -> dict[str, Any]:
    return {f"{noun} {number}": each for number, each in enumerate(inputs, 1)}


def _read_windows(paths: list[Path], size: int, limit: int | None) -> tuple[dict[str, "Samples"], int]:
    """Return the first windows by name, and how many recordings could not be read."""
    from blockdraft.speech.windows import windows

    named, unreadable = dict[str, "Samples"](), 0
    for path in paths:
        try:
            for number, samples in enumerate(windows(path, size), 1):
                if len(named) == (limit or _MAX_WINDOWS):
                    logger.info("Checking the first %d windows. To check more, raise --limit.", len(named))
                    return named, unreadable
                named[f"{path}, window {number}"] = samples
        except InputError as error:
            click.echo(f"{path} (input): {error}")
            unreadable += 1
    if not named:
        raise InputError("There is no sound to check. Give recordings of speech, or a folder of them.")
    return named, unreadable
