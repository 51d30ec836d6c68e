"""Where text comes from, and how to read it."""

import codecs
import os
from dataclasses import dataclass
from pathlib import Path

from blockdraft.errors import Message, OptionError

FORMATS = ("text", "jsonl", "csv", "tsv")

_SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "tsv", ".tab": "tsv"}


@dataclass(frozen=True)
class Source:
    path: str  # or - for standard input
    field: str | None = None
    encoding: str | None = None
    format: str | None = None

    def __post_init__(self) -> None:
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except (LookupError, UnicodeError) as error:
            reason = Message("There is no {encoding} {name!r}. Give one such as cp1252.", name=self.encoding)
            raise OptionError(reason) from error
        if self.format not in (None, *FORMATS):
            raise OptionError.unknown("format", self.format, FORMATS)
        if self.format == "text" and self.field is not None:
            raise OptionError(Message("Plain text has no fields. Leave out {field} or {format}."))

    @classmethod
    def of(cls, given: "str | os.PathLike[str] | Source") -> "Source":
        return given if isinstance(given, Source) else cls(os.fspath(given))

    @property
    def is_stream(self) -> bool:
        """Whether it can be read only once, and may keep the reader waiting."""
        path = Path(self.path)
        return self.path == "-" or (path.exists() and not path.is_file() and not path.is_dir())

    @property
    def stated_format(self) -> str | None:
        return self.format or _SUFFIXES.get(Path(self.path.lower().removesuffix(".gz")).suffix)

    def __str__(self) -> str:
        return "standard input" if self.path == "-" else self.path
