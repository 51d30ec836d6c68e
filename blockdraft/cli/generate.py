import logging
import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import click

from blockdraft.cli.flags import Loader, decoding_flags, input_flag, ray_flags, reading_flags
from blockdraft.cli.help import Command, Section
from blockdraft.cli.progress import Tally
from blockdraft.errors import FileError
from blockdraft.files.decoding import decode_records
from blockdraft.files.input_file import InputFile
from blockdraft.files.job_settings import JobSettings
from blockdraft.files.layout import OUTPUT_FIELD, Layout, PlainText
from blockdraft.files.lines import Line
from blockdraft.files.output import Output, check_destination
from blockdraft.files.reader import open_source
from blockdraft.files.resuming import Decode, kept_records
from blockdraft.options import Options

logger = logging.getLogger(__name__)

_COUNTED_BYTES = 50_000_000  # A larger file is not read twice for the sake of a progress bar.


@click.command(cls=Command)
@click.argument("model")
@click.argument("texts", nargs=-1, metavar="[TEXT]...")
@input_flag(help="Read this file of text, JSON Lines, CSV or TSV instead of standard input.")
@click.option("-o", "--output", default="-", metavar="FILE", help="Write here instead of to standard output.")
@click.option("--json", "as_json", is_flag=True, help="Write a JSON object for each input.")
@reading_flags
@Section.FILES.option(
    "--output-field",
    default=OUTPUT_FIELD,
    show_default=True,
    help="Add each output as this field.",
)
@Section.FILES.option("--resume", is_flag=True, help="Keep what the output file holds, and go on from there.")
@decoding_flags()
@ray_flags
def generate(
    model: str,
    texts: tuple[str, ...],
    input_path: str | None,
    reading: InputFile,
    output: str,
    output_field: str,
    as_json: bool,
    resume: bool,
    replicas: int | None,
    ray_address: str | None,
    options: Options,
    load: Loader,
) -> None:
    """Translate or summarise texts, a file or standard input.

    MODEL is a bundle, or a checkpoint, which is exported on first use. Output N answers input N. One that
    fails is left empty, and the exit status is then 1.

    \b
    blockdraft generate facebook/bart-large-cnn -i articles.txt --truncate
    blockdraft generate en-de -i letter.txt --unit paragraph --split-sentences
    blockdraft generate en-de -i products.csv --field title -o german.csv --resume
    """
    if texts and (input_path or reading != InputFile("-")):
        raise click.UsageError("Give TEXT arguments or a file with its flags, not both.")
    if resume and output == "-":
        raise click.UsageError("--resume continues a file. Name it with -o.")
    source = None if texts else replace(reading, path=input_path or "-")
    check_destination(output, source)
    layout: Layout
    if source:
        layout = open_source(source, keep_layout=bool(options.split_sentences))
    else:
        layout = PlainText(Line(*pair) for pair in enumerate(texts, 1))
    if (options.logprobs or options.num_hypotheses > 1) and not (as_json or layout.format == "jsonl"):
        raise click.UsageError("Text and tables have no room for --logprobs or --num-hypotheses. Add --json.")
    with ExitStack() as stack:
        writer = stack.enter_context(closing(Output(output, layout, output_field, as_json=as_json)))
        decode: Decode
        if replicas:
            from blockdraft.extras import require_extra

            require_extra("ray")
            from blockdraft.serving.ray_cluster import Replica, cluster
            from blockdraft.serving.ray_data import decode_on_ray

            stack.enter_context(cluster(ray_address))
            replica = Replica(model, **load.flags)
            manifest, precision = replica.bundle().manifest, replica.expected_precision()
            decode = partial(decode_on_ray, replica, options=options, workers=replicas)
        else:
            generator = stack.enter_context(load(model))
            manifest, precision = generator.bundle.manifest, generator.precision
            checked, may_wait = generator.tasks.checked(options), bool(source and source.is_stream)
            decode = partial(decode_records, generator, options=checked, may_wait=may_wait)
        settings = JobSettings(model, manifest, precision, load.flags, options, source, writer)
        writer.open_journal(settings.stored())
        tally = Tally()
        for record, failed in kept_records(writer, settings, decode) if resume else ():
            tally.add_earlier(record, failed=failed)
        # A bar would be in the way of a person who types the input or reads the output.
        if source and sys.stderr.isatty() and not (output == "-" and sys.stdout.isatty()):
            stack.enter_context(tally.shown(_count_records(source)))
        tally.start()
        for record, result in decode(layout.records):
            writer.write(record, result)
            tally.add(record, result)
        writer.finish()
    if source:
        logger.info("%s", tally)
    if tally.failed:
        sys.exit(1)


def _count_records(source: InputFile) -> int | None:
    if source.is_stream or Path(source.path).stat().st_size > _COUNTED_BYTES:
        return None
    try:
        return sum(1 for _ in open_source(source, quiet=True).records)
    except FileError:  # It is reported when decoding gets there.
        return None
