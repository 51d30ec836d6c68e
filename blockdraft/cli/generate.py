import json
import logging
import os
import sys
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import IO

import click

from blockdraft.cli.flags import Loader, decoding_flags, input_flag, prefix_flag, task_flag
from blockdraft.runtime.lines import open_lines
from blockdraft.runtime.options import Options
from blockdraft.runtime.results import Result

logger = logging.getLogger(__name__)


@click.command()
@click.argument("model")
@click.argument("texts", nargs=-1, metavar="[TEXT]...")
@input_flag(help="One input a line.  [default: standard input]")
@click.option("-o", "--output", default="-", metavar="FILE", help="[default: standard output]")
@click.option("--json", "as_json", is_flag=True, help="Write a JSON object for each input.")
@task_flag
@prefix_flag
@decoding_flags()
def generate(
    model: str,
    texts: tuple[str, ...],
    input_path: str | None,
    output: str,
    as_json: bool,
    options: Options,
    load: Loader,
) -> None:
    """Decode each input. MODEL is a bundle, or a checkpoint, which is exported on first use.

    Output line N answers input N. A line that fails is left empty, and the exit status is then 1.

    \b
    blockdraft generate facebook/bart-large-cnn -i articles.txt --truncate
    """
    if texts and input_path:
        raise click.UsageError("Give TEXT arguments or -i FILE, not both.")
    path = input_path or "-"
    if not texts and output != "-" and _is_input(output, path):
        raise click.UsageError(f"-o {output} would overwrite the input. Choose another file.")
    if not texts and path == "-" and sys.stdin.isatty():
        options = replace(options, batch_size=1)  # a person is waiting for each answer
    with ExitStack() as stack:
        lines = iter(texts) if texts else stack.enter_context(open_lines(path))
        results = stack.enter_context(load(model)).generate_iter(lines, options)
        # Opened at the first result, so that a refusal leaves an existing file as it was.
        first = list(islice(results, 1))
        stream = stack.enter_context(click.open_file(output, "w", encoding="utf-8"))
        failed = _write(chain(first, results), stream, as_json)
    if failed:
        sys.exit(1)


def _is_input(output: str, path: str) -> bool:
    with suppress(OSError):
        source = os.fstat(sys.stdin.fileno()) if path == "-" else Path(path).stat()
        return Path(output).is_file() and os.path.samestat(source, Path(output).stat())
    return False


def _write(results: Iterable[Result], stream: IO[str], as_json: bool) -> bool:
    """Returns whether any input failed."""
    failed = False
    for line, result in enumerate(results, 1):
        for message in filter(None, [*result.warnings, result.error]):
            logger.warning("Line %d: %s", line, message)
        failed |= result.error is not None
        row = (
            json.dumps(result.to_row(), ensure_ascii=False) if as_json else " ".join(result.text.splitlines())
        )
        print(row, file=stream, flush=True)
    return failed
