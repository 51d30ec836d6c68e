"""Where text comes from, and how to read it."""

import codecs
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from blockdraft.errors import FileError, Message, OptionError

DOCUMENTS = {"html": "HTML", "markdown": "Markdown", "srt": "SRT", "vtt": "WebVTT"}
FORMATS = ("text", "jsonl", "csv", "tsv", *DOCUMENTS)
UNITS = ("line", "paragraph", "file")

_SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "tsv", ".tab": "tsv"}
_DOCUMENT_SUFFIXES = {
    **dict.fromkeys((".html", ".htm", ".xhtml"), "html"),
    **dict.fromkeys((".md", ".markdown"), "markdown"),
    ".srt": "srt",
    ".vtt": "vtt",
}


@dataclass(frozen=True)
class InputFile:
    path: str  # or - for standard input
    field: str | None = None
    encoding: str | None = None
    format: str | None = None
    unit: str | None = None  # what one input of plain text is; by default a line, unless the lines wrap

    def __post_init__(self) -> None:
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except (LookupError, UnicodeError) as error:
            reason = Message("There is no {encoding} {name!r}. Give one such as cp1252.", name=self.encoding)
            raise OptionError(reason) from error
        if self.format not in (None, *FORMATS):
            raise OptionError.unknown("format", self.format, FORMATS)
        if self.format in ("text", *DOCUMENTS) and self.field is not None:
            kind = DOCUMENTS.get(self.format, "Plain text")
            raise OptionError(Message("{kind} has no fields. Leave out {field} or {format}.", kind=kind))
        if self.unit not in (None, *UNITS):
            raise OptionError.unknown("unit", self.unit, UNITS)
        if not (self.is_by_line or self.is_plain_text or self.is_document):
            reason = Message(
                "{unit} {name} is for plain text, and in JSON Lines or a table one input is a field. "
                "Leave out {unit}, or give {format} text and no {field}.",
                name=self.unit,
            )
            raise OptionError(reason)

    @classmethod
    def of(cls, given: "str | os.PathLike[str] | InputFile") -> "InputFile":
        return given if isinstance(given, InputFile) else cls(os.fspath(given))

    @property
    def is_stream(self) -> bool:
        """Return whether the file can be read only once, and may keep the reader waiting."""
        path = Path(self.path)
        return self.path == "-" or (path.exists() and not path.is_file() and not path.is_dir())

    @property
    def names_a_file(self) -> bool:
        """Tell whether the path is a file, or is one word that ends as the name of an input does."""
        is_named_so = self.suffix in (".txt", *_SUFFIXES, *_DOCUMENT_SUFFIXES) and "://" not in self.path
        return os.path.isfile(self.path) or (is_named_so and len(self.path.split()) == 1)  # noqa: PTH113

    @property
    def suffix(self) -> str:
        return Path(self.path.lower().removesuffix(".gz")).suffix

    @property
    def stated_format(self) -> str | None:
        document = _DOCUMENT_SUFFIXES.get(self.suffix) if self.field is None else None
        return self.format or _SUFFIXES.get(self.suffix, document)

    @property
    def is_document(self) -> bool:
        return self.stated_format in DOCUMENTS

    @property
    def is_plain_text(self) -> bool:
        return self.field is None and self.stated_format in (None, "text")

    @property
    def is_by_line(self) -> bool:
        return self.unit in (None, "line")

    @staticmethod
    def stdin() -> TextIO:
        if sys.stdin is None:
            raise FileError("Standard input is closed. Name a file to read instead.")
        return sys.stdin

    def __str__(self) -> str:
        return "standard input" if self.path == "-" else self.path
