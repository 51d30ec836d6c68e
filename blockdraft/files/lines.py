"""From bytes to lines. A line ends at LF, CRLF or CR, and nowhere else."""

import codecs
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from blockdraft.errors import FileError, summarise
from blockdraft.files.input_file import InputFile

MAX_LINE_CHARACTERS = 1_000_000  # This counts all of a line's fields.

_NOT_TEXT = {
    b"PK\x03\x04": "a ZIP archive, or an Office document",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"%PDF-": "a PDF",
    b"{\\rtf": "rich text",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"PAR1\x15": "Parquet",
}
_UNDECODED = re.compile("[\udc80-\udcff]")


class Line(NamedTuple):
    number: int
    text: str
    error: str | None = None


def _mark_bytes(error: UnicodeError) -> tuple[str, int]:
    """Act like `surrogateescape` for any encoding, so that a bad byte costs only its own line."""
    assert isinstance(error, UnicodeDecodeError)
    return "".join(chr(0xDC80 | byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error("blockdraft", _mark_bytes)


class Lines:
    """A file's lines. It opens at once, to refuse a missing file early, and closes when it has been read."""

    def __init__(self, source: InputFile) -> None:
        self._source, self._stack = source, ExitStack()
        try:
            stream: Any = self._stack.enter_context(_open(source.path))
            if stream.peek(2).startswith(b"\x1f\x8b"):
                stream = gzip.GzipFile(fileobj=stream)
            start = stream.peek(64)[:4096]
            self.encoding = _choose_encoding(source, start)
        except (OSError, EOFError, zlib.error) as error:
            self._stack.close()
            cause = getattr(error, "strerror", None) or summarise(error)
            raise FileError(f"Cannot read {source}: {cause}. Give a text file.") from error
        except FileError:
            self._stack.close()
            raise
        self.is_plain_utf8 = self.encoding == "utf-8"
        self._text = io.TextIOWrapper(stream, self.encoding, errors="blockdraft")

    def __iter__(self) -> Generator[Line]:
        number = 0
        try:
            with self._stack:
                while text := self._text.readline(MAX_LINE_CHARACTERS + 1):
                    yield self._line(number + 1, text)
                    number += 1
        except (OSError, EOFError, zlib.error) as error:
            raise FileError(
                f"Cannot read {self._source} after line {number:,}: {summarise(error)}. Copy it again."
            ) from error

    def read_bytes(self, limit: int) -> bytes:
        """Return up to `limit` bytes of the file, decompressed, in place of its lines."""
        try:
            with self._stack:
                return bytes(self._text.buffer.read(limit))
        except (OSError, EOFError, zlib.error) as error:
            raise FileError(f"Cannot read {self._source}: {summarise(error)}. Copy it again.") from error

    def _line(self, number: int, text: str) -> Line:
        if len(text) > MAX_LINE_CHARACTERS and not text.endswith("\n"):
            while text and not text.endswith("\n"):
                text = self._text.readline(MAX_LINE_CHARACTERS)
            return Line(
                number, "", f"The line is over the limit of {MAX_LINE_CHARACTERS:,} characters. Split it."
            )
        text = text.removesuffix("\n").removeprefix("\ufeff")  # concatenated files have BOMs inside
        if found := None if text.isascii() else _UNDECODED.search(text):
            name = self.encoding.removesuffix("-sig").upper()
            cause = f"The line is not valid {name} at character {found.start() + 1}"
            return Line(number, text, f"{cause}. Name the file's --encoding, such as cp1252.")
        return Line(number, text)


def _open(path: str) -> io.BufferedReader:
    if path != "-":
        return Path(path).open("rb")
    try:  # a reader of our own: a thread that waits on Python's would stop it from shutting down
        return open(InputFile.stdin().fileno(), "rb", closefd=False)
    except io.UnsupportedOperation:  # standard input has been replaced within this process
        return io.BufferedReader(io.BytesIO(sys.stdin.buffer.read()))


def _choose_encoding(source: InputFile, start: bytes) -> str:
    if kind := next((label for magic, label in _NOT_TEXT.items() if start.startswith(magic)), None):
        raise FileError(f"{source} is {kind}. Save it as plain text, CSV or JSON Lines, gzipped or not.")
    detected = json.detect_encoding(start)  # by a byte order mark, or by the zeros of a first Latin letter
    named = codecs.lookup(source.encoding or detected).name
    if detected in ("utf-8-sig", "utf-16", "utf-32") or detected.startswith(f"{named}-"):
        return detected  # a mark overrides --encoding, and `utf-16` leaves the byte order open
    if source.encoding is None and named == "utf-8" and re.search(rb"[\r\n]\0|\0[\r\n]", start):
        raise FileError(
            f"{source} has zero bytes at line ends. Name its --encoding, such as utf-16-le, "
            "or utf-8 if they are only padding."
        )
    return {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(named, named)
