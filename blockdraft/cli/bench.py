import json
import logging
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import click

from blockdraft.cli.advice import after_bench
from blockdraft.cli.flags import Loader, decoding_flags, input_flag, limit_flag, reading_flags, require_input
from blockdraft.cli.help import Command
from blockdraft.cli.progress import with_progress
from blockdraft.errors import InputError
from blockdraft.files.input_file import InputFile
from blockdraft.files.reader import read_texts
from blockdraft.files.recordings import list_recordings
from blockdraft.options import Options
from blockdraft.text.sentences import has_words

if TYPE_CHECKING:
    from blockdraft.generator import Generator
    from blockdraft.timing import Comparison

logger = logging.getLogger(__name__)


@click.command(cls=Command)
@click.argument("bundle")
@input_flag(required=True, help="Time the inputs in this file, or for Whisper, this recording or folder.")
@click.option("--json", "as_json", is_flag=True, help="Write the figures as JSON.")
@reading_flags
@limit_flag
@decoding_flags(without=(), batch_size=1)
def bench(
    bundle: str,
    input_path: str,
    reading: InputFile,
    limit: int | None,
    as_json: bool,
    options: Options,
    load: Loader,
) -> None:
    """Time drafting against plain decoding on your own text or speech.

    \b
    blockdraft bench summariser -i articles.txt --truncate
    blockdraft bench whisper -i recordings
    """
    from blockdraft.timing import time_drafting

    require_input(input_path)
    with load(bundle) as generator:
        opened, size = generator.bundle, options.batch_size
        inputs: list[Any] = (
            list_recordings([input_path])[:limit]
            if opened.manifest.speech
            else _decodable(generator, read_texts(replace(reading, path=input_path), limit), options)
        )
        batches = [inputs[start : start + size] for start in range(0, len(inputs), size)]
        comparison = time_drafting(generator, with_progress(batches), options)
        setup = {"backend": generator.backend, "precision": generator.precision, "threads": generator.threads}
    if as_json:
        click.echo(json.dumps(setup | {"batch_size": size} | asdict(comparison)))
    else:
        click.echo(", ".join(f"{key} {value}" for key, value in setup.items()) + f", batch {size}")
        _print_table(comparison)
        for line in after_bench(str(opened.folder), opened.manifest, comparison.speed_up, size):
            logger.info("%s", line)


def _decodable(generator: "Generator", lines: list[str], options: Options) -> list[str]:
    texts, options = [], generator.tasks.checked(options)
    for number, line in enumerate(lines, 1):
        try:
            if has_words(line):
                generator.tasks.from_text(line, options)
                texts.append(line)
        except InputError as error:
            logger.warning("Line %d is left out: %s", number, error)
    return texts


def _print_table(comparison: "Comparison") -> None:
    click.echo(f"{'':8}{'median ms':>11}{'p95 ms':>11}{'tokens/s':>11}{'tokens a pass':>15}")
    for name, timing in (("plain", comparison.plain), ("drafted", comparison.drafted)):
        click.echo(
            f"{name:8}{timing.median_ms:11.1f}{timing.p95_ms:11.1f}"
            f"{timing.tokens_per_second:11.1f}{timing.tokens_per_pass:15.2f}"
        )
    click.echo(
        f"Speed-up over plain decoding: {comparison.speed_up:.2f}x. "
        f"Identical outputs: {comparison.identical} of {comparison.inputs}."
    )
    if comparison.speed_up < 1.02:
        click.echo("Drafting does not pay on these inputs.")
