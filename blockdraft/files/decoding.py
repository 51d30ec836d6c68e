"""A stream of records through a generator, in order."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from blockdraft.errors import FileError
from blockdraft.files.layout import Layout, Record
from blockdraft.files.read_ahead import ReadAhead
from blockdraft.files.reader import text_of
from blockdraft.options import Options
from blockdraft.results import Result
from blockdraft.text.documents import Reader
from blockdraft.text.notices import refusal
from blockdraft.windows import windows

if TYPE_CHECKING:
    from blockdraft.generator import Generator

Decode = Callable[[Iterator[Record]], Iterator[tuple[Record, Result]]]


def decode_records(
    generator: "Generator",
    records: Iterator[Record],
    options: Options,
    reader: Reader | None = None,
    *,
    may_wait: bool = False,
) -> Iterator[tuple[Record, Result]]:
    """Yield each record with its result. If reading `may_wait`, decode what has arrived without delay."""
    ahead, errors = ReadAhead(records) if may_wait else None, list[FileError]()
    readable = _until_error(ahead or records, errors)
    more_is_coming = ahead.more_is_coming if ahead else lambda: True
    for window in windows(readable, options.batch_size, lambda record: len(record.text), more_is_coming):
        # A document's reader composes its accents.
        texts = (record.text if reader else text_of(record) for record in window)
        yield from zip(window, generator.generate_iter(texts, options, reader=reader), strict=True)
    if errors:
        raise errors[0]


def completed(
    decode: Decode, layout: Layout, records: Iterator[Record], options: Options
) -> Iterator[tuple[Record, Result]]:
    """Decode, and add the layout's own errors and warnings. `strict` fails these warnings too."""
    for record, decoded in decode(records):
        if layout.reader and options.max_new_tokens and decoded.finish_reason == "length":
            decoded = _failed(decoded, "--max-new-tokens cuts the document short. Raise it, or leave it out.")
        result = layout.completed(record, decoded)
        if options.strict and result.warnings and not result.error:
            result = _failed(result, str(refusal(result.warnings[0])))
        yield record, result


def _failed(result: Result, error: str) -> Result:
    return Result(
        finish_reason="error", error=error, warnings=result.warnings, warning_kinds=result.warning_kinds
    )


def _until_error(records: Iterable[Record], errors: list[FileError]) -> Iterator[Record]:
    """Yield records until a read fails, so that those before the error are still decoded."""
    try:
        yield from records
    except FileError as error:
        errors.append(error)
