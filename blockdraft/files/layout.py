"""A layout turns lines into records, and a record and its result into a line of output."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from blockdraft.errors import FileError
from blockdraft.files.lines import Line
from blockdraft.runtime.results import Result

OUTPUT_FIELD = "output"

# Python's own `splitlines`, among others, would break a JSON row at these, and UTF-8 cannot hold the rest.
_TO_ESCAPE = re.compile("[\x85\u2028\u2029\ud800-\udfff]")


class Record(NamedTuple):
    number: int  # of its first line
    text: str
    error: str | None = None
    fields: Any = None  # whatever its layout needs to write it again


class Layout(ABC):
    records: Iterator[Record]
    quotes_line_ends = False  # whether a record of the output can span lines

    def preamble(self, output_field: str) -> str:
        """What the output starts with, before any record."""
        return ""

    @abstractmethod
    def render(self, record: Record, result: Result, output_field: str) -> str: ...

    def shows_failure(self, record: Record, rendered: str, output_field: str) -> bool:
        """Whether an earlier run wrote this for a record that failed."""
        blank = self.render(record, Result(finish_reason="error"), output_field)
        return record.error is not None or (rendered == blank and any(map(str.isalnum, record.text)))

    def named_fields(self, record: Record) -> dict[str, Any]:
        return {}


class PlainText(Layout):
    def __init__(self, lines: Iterable[Line]) -> None:
        self.records = (Record(*line) for line in lines)

    def render(self, record: Record, result: Result, output_field: str) -> str:
        return " ".join(result.text.splitlines()) + "\n"


class JsonLines(Layout):
    def __init__(self, lines: Iterator[Line], first: list[Line], name: str, field: str | None) -> None:
        """`first` is what has been read from `lines` already."""
        objects = [row for row in map(_parse, first) if isinstance(row, dict)]
        names = list(dict.fromkeys(key for row in objects for key in row))
        if field is None or (objects and find_field(field, names) is None):
            raise no_such_field(name, field, names)
        self._field = field
        self.records = (self._record(line) for part in (first, lines) for line in part)

    def render(self, record: Record, result: Result, output_field: str) -> str:
        if record.fields is None and record.error is None:
            return "\n"
        added = {output_field: result.text, "warnings": result.warnings, "error": result.error}
        kept = {key: value for key, value in added.items() if value or key == output_field}
        return json_row(record.fields or {}, kept, reserved=added)

    def shows_failure(self, record: Record, rendered: str, output_field: str) -> bool:
        return is_failed_row(rendered)

    def named_fields(self, record: Record) -> dict[str, Any]:
        return record.fields or {}

    def _record(self, line: Line) -> Record:
        if line.error or not line.text.strip():
            return Record(line.number, "", line.error)
        if not isinstance(fields := _parse(line), dict):
            return Record(
                line.number, "", "The line is not a JSON object. Give one object a line.", {"line": line.text}
            )
        if (key := find_field(self._field, fields)) is None:
            return Record(line.number, "", f"The line has no field {self._field!r}. Add it.", fields)
        if not isinstance(fields[key], str | None):
            return Record(line.number, "", f"The field {key!r} is not text. Give a string.", fields)
        return Record(line.number, fields[key] or "", None, fields)


def find_field(wanted: str, names: Iterable[str]) -> str | None:
    alike = [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
    return wanted if wanted in alike else next(iter(alike), None)


def no_such_field(name: str, field: str | None, names: list[str]) -> FileError:
    cause = f"{name} has fields" if field is None else f"{name} has no field {field!r}"
    listed = ", ".join(key[:40] for key in names[:20]) or "none found"
    return FileError(f"{cause}. Name one with --field ({listed}), or read whole lines with --format text.")


def json_row(fields: dict[str, Any], added: dict[str, Any], reserved: Iterable[str]) -> str:
    """A field that has the name of one of ours is kept as `input_NAME`."""
    row, ours = {}, set(reserved)
    for key, value in fields.items():
        name = key
        while name in ours or (name != key and name in fields):
            name = f"input_{name}"
        row[name] = value
    return (
        _TO_ESCAPE.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(row | added, ensure_ascii=False))
        + "\n"
    )


def is_failed_row(rendered: str) -> bool:
    row = _parse(Line(0, rendered))
    return isinstance(row, dict) and "error" in row


def _parse(line: Line) -> object:
    try:
        return json.loads(line.text)
    except (ValueError, RecursionError):
        return None
