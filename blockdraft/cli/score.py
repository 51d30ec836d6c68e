import json
import logging
import sys
from dataclasses import replace
from itertools import tee, zip_longest

import click

from blockdraft.cli.flags import Loader, decoding_flags, paired_source, reading_flags, target_field_flag
from blockdraft.cli.help import Command
from blockdraft.errors import FileError
from blockdraft.files.input_file import InputFile
from blockdraft.files.layout import Record
from blockdraft.files.output import check_destination
from blockdraft.files.reader import open_source, text_of
from blockdraft.options import Options
from blockdraft.results import Result

logger = logging.getLogger(__name__)


@click.command(cls=Command)
@click.argument("model")
@click.option("--sources", required=True, metavar="FILE", help="Read the inputs from this file.")
@click.option("--targets", metavar="FILE", help="Read the output to score for each input from this file.")
@reading_flags
@target_field_flag
@click.option("--json", is_flag=True, hidden=True, expose_value=False)  # Rows are always JSON.
@decoding_flags(searching=False, logprobs=True)
def score(
    model: str,
    sources: str,
    targets: str | None,
    reading: InputFile,
    target_field: str | None,
    options: Options,
    load: Loader,
) -> None:
    """Give the log-probabilities of outputs that you supply.

    Each target gets a JSON row with the log-probability of each of its tokens, and their sum.

    \b
    blockdraft score en-de --sources english.txt --targets german.txt
    """
    source = replace(reading, path=sources)
    if (target := paired_source(source, targets, target_field)) is None:
        raise click.UsageError("Give the outputs to score with --targets or --target-field.")
    if sources == targets == "-":
        raise click.UsageError("Only one of --sources and --targets can be standard input.")
    check_destination("-", [source, target])
    records = zip_longest(open_source(source).records, open_source(target).records)
    pairs, left, right = tee((_paired(pair, source, target) for pair in records), 3)
    has_failed = False
    with load(model) as generator:
        texts = (text_of(pair[0]) for pair in left), (text_of(pair[1]) for pair in right)
        for result, (first, second) in zip(generator.score_iter(*texts, options), pairs, strict=True):
            if error := first.error or second.error:
                result = Result(finish_reason="error", error=error)
            for message in filter(None, [first.warning, *result.warnings, result.error]):
                logger.warning("Line %d: %s", first.number, message)
            has_failed |= result.error is not None
            click.echo(json.dumps(result.to_row()))
    if has_failed:
        sys.exit(1)


def _paired(
    pair: tuple[Record | None, Record | None], source: InputFile, target: InputFile
) -> tuple[Record, Record]:
    first, second = pair
    if first is None or second is None:
        shorter, longer = (source, target) if first is None else (target, source)
        units = "lines" if shorter.is_by_line else "inputs"
        raise FileError(f"{shorter} has fewer {units} than {longer}. Give one target for each source.")
    return first, second
