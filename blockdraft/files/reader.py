"""The one reader of users' text."""

import logging
import re
import unicodedata
from collections.abc import Iterator
from itertools import chain, islice

from blockdraft.errors import FileError
from blockdraft.files.hard_wrapping import unless_wrapped
from blockdraft.files.input_file import DOCUMENTS, InputFile
from blockdraft.files.json_rows import parse_object
from blockdraft.files.layout import JsonLines, Layout, PlainText, Record
from blockdraft.files.lines import Line, Lines
from blockdraft.files.paragraphs import Paragraphs, WholeFile
from blockdraft.files.resources import refuse_resource
from blockdraft.files.table import DELIMITERS, Table, tsv_delimiters
from blockdraft.text.sentences import has_words

logger = logging.getLogger(__name__)

_SNIFF_LINES = 100  # This many lines of a JSON file are read to find its fields.
# Sorting a run of combining marks takes quadratic time, so a run longer than any word is cut.
_RUN_OF_MARKS = re.compile(r"([^\w\s]{64})")


def open_source(source: InputFile) -> Layout:
    """Open a file of inputs. Whatever is wrong with all of it is raised here. A bad record has an `error`."""
    if source.is_document:
        raise FileError(
            f"{source} is {DOCUMENTS[str(source.stated_format)]}, which only `blockdraft generate` reads. "
            "Give plain text, JSON Lines or CSV, or read its markup as text too with --format text."
        )
    if source.field is None:
        refuse_resource(source)
    opened, kind = Lines(source), source.stated_format
    lines: Iterator[Line] = iter(opened)
    if source.is_plain_text:
        if source.unit == "file":
            return WholeFile(lines, str(source))
        if source.unit == "paragraph":
            return Paragraphs(lines)
        return PlainText(lines if source.unit else unless_wrapped(lines, source))
    first = []
    for line in lines:
        first.append(line)
        if line.text.strip() or len(first) == _SNIFF_LINES:
            break
    if first and parse_object(first[-1].text) is None:  # JSON Lines are often saved as .json.
        refuse_resource(source)
    if kind == "jsonl" or (kind is None and first and first[-1].text.lstrip().startswith("{")):
        first += islice(lines, 0 if source.is_stream else _SNIFF_LINES)
        return JsonLines(lines, first, str(source), source.field)
    delimiters, lines = DELIMITERS, chain(first, lines)
    if kind == "tsv":
        delimiters, lines = tsv_delimiters(lines, source.field, is_stream=source.is_stream)
    return Table(lines, str(source), source.field, delimiters, with_bom=not opened.is_plain_utf8)


def normalise_nfc(text: str) -> str:
    """Compose accents into NFC, the form that models were trained on."""
    if text.isascii():
        return text
    return "".join(unicodedata.normalize("NFC", part) for part in _RUN_OF_MARKS.split(text))


def text_of(record: Record) -> str:
    return "" if record.error else normalise_nfc(record.text)


def iter_texts(source: InputFile, *, quiet: bool = False) -> Iterator[str]:
    """Yield each record's text. A bad one is logged and left blank, so that aligned files stay aligned."""
    for record in open_source(source).records:
        if record.error and not quiet:
            logger.warning("Line %d of %s is left out: %s", record.number, source, record.error)
        elif record.warning and not quiet:
            logger.warning("Line %d of %s: %s", record.number, source, record.warning)
        yield text_of(record)


def read_texts(source: InputFile, limit: int | None) -> list[str]:
    texts = list(islice(iter_texts(source), limit))
    if not any(map(has_words, texts)):
        raise FileError(f"{source} holds no text. Give a file with one input a line.")
    return texts
