import logging
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from blockdraft.bundle.manifest import Manifest
from blockdraft.cli.flags import Loader, decoding_flags, input_flag, ray_flags, reading_flags, texts_argument
from blockdraft.cli.help import Command, Section
from blockdraft.cli.progress import Tally
from blockdraft.errors import FileError
from blockdraft.files.decoding import completed, decode_records
from blockdraft.files.document import Document
from blockdraft.files.input_file import InputFile
from blockdraft.files.job_settings import JobSettings
from blockdraft.files.layout import OUTPUT_FIELD, Layout, OneText, PlainText
from blockdraft.files.lines import Line
from blockdraft.files.old_journals import as_first_read, is_carried_over
from blockdraft.files.output import Output, check_destination
from blockdraft.files.reader import open_source
from blockdraft.files.resuming import kept_records
from blockdraft.options import Options

if TYPE_CHECKING:
    from blockdraft.bundle.folder import Bundle

logger = logging.getLogger(__name__)

_COUNTED_BYTES = 50_000_000  # A larger file is not read twice for the sake of a progress bar.


@click.command(cls=Command)
@click.argument("model")
@texts_argument
@input_flag(help="Read this file of text, HTML, Markdown, subtitles, JSON Lines, CSV or TSV.")
@click.option("-o", "--output", default="-", metavar="FILE", help="Write here instead of to standard output.")
@click.option("--overwrite", is_flag=True, help="Allow -o to replace a file that is not empty.")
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
    overwrite: bool,
    replicas: int | None,
    ray_address: str | None,
    options: Options,
    load: Loader,
) -> None:
    """Translate or summarise texts, a file or standard input.

    MODEL is a bundle, or a checkpoint, which is exported on first use. Output N answers input N. One that
    fails is left empty, and the exit status is then 1. HTML, Markdown, SRT and WebVTT are translated in
    place: only their words change.

    \b
    blockdraft generate en-de "The ferry is late. Take the train."
    blockdraft generate en-de -i README.md -o README.de.md
    blockdraft generate en-de -i letter.txt --unit paragraph
    blockdraft generate facebook/bart-large-cnn -i article.txt --unit file
    blockdraft generate en-de -i products.csv --field title -o german.csv --resume
    """
    if texts and (input_path or reading != InputFile("-")):
        raise click.UsageError("Give TEXT arguments or a file with its flags, not both.")
    if resume and output == "-":
        raise click.UsageError("--resume continues a file. Name it with -o.")
    if resume and overwrite:
        raise click.UsageError("--resume keeps the output, and --overwrite replaces it. Leave one out.")
    source = None if texts else replace(reading, path=input_path or "-")
    check_destination(output, [source])
    if carried_over := resume and is_carried_over(Path(output)):
        options, source = replace(options, raw=True), source and as_first_read(source)
        logger.warning(
            "An earlier release began %s, so it goes on as it began: with --raw, and reading any document "
            "as plain text. For today's defaults, start it again with --overwrite.",
            output,
        )
    layout = _open_file(source) if source else _open_arguments(texts)
    if (options.logprobs or options.num_hypotheses > 1) and not (as_json or layout.format == "jsonl"):
        raise click.UsageError("Text and tables have no room for --logprobs or --num-hypotheses. Add --json.")
    if not (as_json or carried_over):
        layout.reserve(output_field)
    with ExitStack() as stack:
        writer = Output(output, layout, output_field, as_json=as_json, may_exist=resume or overwrite)
        stack.enter_context(closing(writer))
        started = time.time()
        if replicas:
            from blockdraft.extras import require_extra

            require_extra("ray")
            from blockdraft.serving.ray_cluster import Replica, cluster
            from blockdraft.serving.ray_data import decode_on_ray

            stack.enter_context(cluster(ray_address))
            replica = Replica(model, **load.flags)
            bundle, precision = replica.bundle(), replica.expected_precision()
            engine = None
            decode_with = partial(decode_on_ray, replica, options=options, workers=replicas)
        else:
            generator = stack.enter_context(load(model))
            bundle, precision = generator.bundle, generator.precision
            engine = f"{generator.setup.backend} on {generator.setup.processor}"
            checked, may_wait = generator.tasks.checked(options), bool(source and source.is_stream)
            decode_with = partial(decode_records, generator, options=checked, may_wait=may_wait)
        manifest = _in_view(bundle, options)
        layout = writer.layout = _for_model(layout, manifest, options)
        decode = partial(completed, partial(decode_with, reader=layout.reader), layout, options=options)
        _note_search(bundle, manifest, options, started)
        settings = JobSettings(
            model, bundle.manifest, precision, engine, load.flags, options, source, writer, carried_over
        )
        writer.open_journal(settings.stored())
        tally = Tally(layout)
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


def _open_file(source: InputFile) -> Layout:
    if source.is_document and source.unit:
        raise click.UsageError(
            f"--unit is for plain text, and {source} is read as one document. "
            "Leave out --unit, or give --format text."
        )
    return Document(source) if source.is_document else open_source(source)


def _open_arguments(texts: tuple[str, ...]) -> Layout:
    """Only a single text keeps its line breaks, since a line for each is what tells several apart."""
    if len(texts) == 1 and len(texts[0].splitlines()) > 1:
        return OneText(texts[0])
    return PlainText(Line(*pair) for pair in enumerate(texts, 1))


def _in_view(bundle: "Bundle", options: Options) -> Manifest:
    """Return the manifest for the task that the options choose, which a target language may do."""
    from blockdraft.bundle.tasks import task_view
    from blockdraft.text.directions import with_direction

    return task_view(bundle.manifest, with_direction(bundle, options).task, None)


def _for_model(layout: Layout, manifest: Manifest, options: Options) -> Layout:
    purpose, splits = manifest.purpose.kind, options.split_sentences
    if splits is None:
        splits = purpose == "translation" and not options.raw
    return layout.for_model(summarises=purpose == "summarisation", splits_sentences=splits)


def _note_search(bundle: "Bundle", manifest: Manifest, options: Options, started: float) -> None:
    """Say what search the checkpoint asks for, unless an export since `started` has just said the same."""
    from blockdraft.bundle.folder import MANIFEST

    is_new = (bundle.folder / MANIFEST).stat().st_mtime > started
    said = (manifest.base_task or manifest).search.advice if is_new else None
    if manifest.search.advice not in (None, said) and not (options.uses_beams or options.samples):
        logger.info("%s", manifest.search.advice)


def _count_records(source: InputFile) -> int | None:
    if source.is_document:
        return 1
    if source.is_stream or Path(source.path).stat().st_size > _COUNTED_BYTES:
        return None
    try:
        return sum(1 for _ in open_source(source).records)
    except FileError:  # It is reported when decoding gets there.
        return None
