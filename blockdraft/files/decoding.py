"""A stream of records through a generator, in order."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from blockdraft.errors import FileError
from blockdraft.files.layout import Record
from blockdraft.files.read_ahead import ReadAhead
from blockdraft.files.reader import text_of
from blockdraft.options import Options
from blockdraft.results import Result
from blockdraft.windows import windows

if TYPE_CHECKING:
    from blockdraft.generator import Generator


def decode_records(
    generator: "Generator", records: Iterator[Record], options: Options, *, may_wait: bool = False
) -> Iterator[tuple[Record, Result]]:
    """Yield each record with its result. If reading `may_wait`, decode what has arrived without delay."""
    ahead, errors = ReadAhead(records) if may_wait else None, list[FileError]()
    readable = _until_error(ahead or records, errors)
    more_is_coming = ahead.more_is_coming if ahead else lambda: True
    for window in windows(readable, options.batch_size, lambda record: len(record.text), more_is_coming):
        for record, result in zip(
            window, generator.generate_iter(map(text_of, window), options), strict=True
        ):
            if record.error:
                result = Result(finish_reason="error", error=record.error)
            if record.warning:
                result = replace(result, warnings=[record.warning, *result.warnings])
            yield record, result
    if errors:
        raise errors[0]


def _until_error(records: Iterable[Record], errors: list[FileError]) -> Iterator[Record]:
    """Yield records until a read fails, so that those before the error are still decoded."""
    try:
        yield from records
    except FileError as error:
        errors.append(error)
