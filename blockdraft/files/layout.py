"""A layout turns lines into records, and a record and its result into a line of output."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from blockdraft.errors import FileError
from blockdraft.files.json_rows import dump_object, extended, parse_object
from blockdraft.files.lines import Line
from blockdraft.results import SCORE_FIELDS, Result
from blockdraft.text.documents import Reader

OUTPUT_FIELD = "output"


class Record(NamedTuple):
    number: int  # the number of its first line
    text: str
    error: str | None = None
    fields: Any = None  # whatever its layout needs to write it again
    warning: str | None = None


class Layout(ABC):
    format: str
    records: Iterator[Record]
    noun = "line"  # what messages call a record
    reader: Reader | None = None  # set if a record is a document, with markup of its own

    def for_model(self, *, summarises: bool, splits_sentences: bool) -> "Layout":
        """Return the layout that suits a model. A file is opened first, so that it can be refused early."""
        return self

    def place(self, record: Record) -> str:
        """Return where a user finds the record."""
        return f"Line {record.number}"

    def completed(self, record: Record, result: Result) -> Result:
        """Return the result with what is known only to the file's reader."""
        if record.error:
            result = Result(finish_reason="error", error=record.error)
        return with_warning(result, record.warning, "input") if record.warning else result

    def reserve(self, output_field: str) -> None:  # noqa: B027
        """Refuse records that have a value of their own under this name."""

    def preamble(self, output_field: str) -> str:
        """Return what the output starts with, before any record."""
        return ""

    @abstractmethod
    def render(self, record: Record, result: Result, output_field: str) -> str: ...

    def encode(self, text: str) -> bytes:
        return as_utf8(text)

    def as_object(self, record: Record) -> str:
        """Return the record's fields as a JSON object."""
        return "{}"

    def split_output(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        """Yield what `render` wrote for each record, except a last one that is torn."""
        return whole_lines(lines)


class PlainText(Layout):
    format = "text"

    def __init__(self, lines: Iterable[Line]) -> None:
        self.records = (Record(*line) for line in lines)

    def render(self, record: Record, result: Result, output_field: str) -> str:
        return " ".join(result.text.splitlines()) + "\n"


class OneText(Layout):
    """A single input, whose output keeps its line breaks."""

    format = "text"

    def __init__(self, text: str | None, noun: str = Layout.noun) -> None:
        self.records, self.noun = iter([] if text is None else [Record(1, text)]), noun

    def render(self, record: Record, result: Result, output_field: str) -> str:
        return result.text.removesuffix("\n") + "\n"

    def split_output(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        if (whole := b"".join(lines)).endswith(b"\n"):
            yield whole


class JsonLines(Layout):
    """A record's `fields` is its object, as text."""

    format = "jsonl"

    def __init__(self, lines: Iterator[Line], first: list[Line], name: str, field: str | None) -> None:
        """`first` is what has been read from `lines` already."""
        objects = [row for line in first if (row := parse_object(line.text)) is not None]
        names = list(dict.fromkeys(key for row in objects for key in row))
        if field is None or (objects and find_field(field, names) is None):
            raise no_such_field(name, field, names)
        self._field, self._name, self._first_names, self._reserved = field, name, names, ""
        self.records = (self._record(line) for part in (first, lines) for line in part)

    def reserve(self, output_field: str) -> None:
        if output_field in ("warnings", "error", *SCORE_FIELDS):
            raise FileError(f"{output_field!r} is a field of every result. Name another with --output-field.")
        # The default is one of our own names, which are moved aside.
        self._reserved = "" if output_field == OUTPUT_FIELD else output_field
        if self._reserved and output_field in self._first_names:
            raise field_is_taken(self._name, "field", output_field)

    def render(self, record: Record, result: Result, output_field: str) -> str:
        if record.fields is None and record.error is None:
            return "\n"
        if self._reserved and self._reserved in (parse_object(self.as_object(record)) or ()):
            raise field_is_taken(f"Line {record.number:,} of {self._name}", "field", output_field)
        added = {output_field: result.text, "warnings": result.warnings, "error": result.error}
        kept = {key: value for key, value in added.items() if value or key == output_field}
        scores = result.scores_row()
        return extended(self.as_object(record), kept | scores, reserved=added | scores)

    def as_object(self, record: Record) -> str:
        return str(record.fields or "{}")

    def _record(self, line: Line) -> Record:
        if line.error or not line.text.strip():
            return Record(line.number, "", line.error)
        if (fields := parse_object(line.text)) is None:
            error = "The line is not a JSON object. Give one object a line."
            return Record(line.number, "", error, dump_object({"line": line.text}))
        if (key := find_field(self._field, fields)) is None:
            return Record(line.number, "", f"The line has no field {self._field!r}. Add it.", line.text)
        if not isinstance(fields[key], str | None):
            return Record(line.number, "", f"The field {key!r} is not text. Give a string.", line.text)
        return Record(line.number, fields[key] or "", None, line.text)


def with_warning(result: Result, warning: str, kind: str) -> Result:
    return replace(result, warnings=[warning, *result.warnings], warning_kinds=[kind, *result.warning_kinds])


def as_utf8(text: str) -> bytes:
    """Bytes that could not be decoded, in a row that failed, go out as they came."""
    return text.encode(errors="surrogateescape")


def whole_lines(lines: Iterable[bytes]) -> Iterator[bytes]:
    return (line for line in lines if line.endswith(b"\n"))


def find_field(wanted: str, names: Iterable[str]) -> str | None:
    alike = [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
    return wanted if wanted in alike else next(iter(alike), None)


def field_is_taken(name: str, noun: str, field: str) -> FileError:
    return FileError(f"{name} has a {noun} {field!r} already. Name another with --output-field.")


def no_such_field(name: str, field: str | None, names: list[str]) -> FileError:
    cause = f"{name} has fields" if field is None else f"{name} has no field {field!r}"
    listed = ", ".join(key[:40] for key in names[:20]) or "none found"
    return FileError(f"{cause}. Name one with --field ({listed}), or read whole lines with --format text.")
