from dataclasses import replace
from typing import Any

import click

from blockdraft.cli.flags import input_flag, limit_flag, reading_flags, shared_flags
from blockdraft.cli.help import Command
from blockdraft.files.input_file import InputFile
from blockdraft.files.reader import read_texts
from blockdraft.files.recordings import list_recordings

_DEFAULT_LIMIT = 100


@click.command(cls=Command)
@click.argument("bundle", required=False)
@input_flag(help="Time the first 100 inputs in this file or folder, not built-in ones. None is printed.")
@reading_flags
@limit_flag
@shared_flags("backend", "precision", "device_index", "engine_dir")
def report(
    bundle: str | None, input_path: str | None, reading: InputFile, limit: int | None, **flags: Any
) -> None:
    """Describe this machine, and test a bundle on it, for a bug report.

    If TensorRT is installed, it tests that, and builds the engines if there are none.

    \b
    blockdraft report en-de
    """
    from blockdraft.bug_report import BundleReport, Section, hardware, printed, versions
    from blockdraft.bundle.folder import Bundle

    sections: list[Section] = [versions, hardware]
    if bundle is not None:
        opened, limit, inputs = Bundle.open(bundle), limit or _DEFAULT_LIMIT, list[Any]()
        if input_path and opened.manifest.speech:
            inputs = list_recordings([input_path])[:limit]
        elif input_path:
            inputs = read_texts(replace(reading, path=input_path), limit)
        sections += BundleReport(opened, inputs, **flags).sections()
    elif input_path:
        raise click.UsageError("-i needs a BUNDLE to decode it with.")
    for line in printed(sections):
        click.echo(line)
