"""Writing a record for each input, so that a job which dies can be resumed from its output alone."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from blockdraft.errors import FileError
from blockdraft.files.layout import Layout, Record, is_failed_row, json_row
from blockdraft.files.source import Source
from blockdraft.runtime.results import Result


class Output:
    """`settings` names the job. It is kept in a hidden file beside the output until the job is finished."""

    def __init__(self, path: str, layout: Layout, field: str, settings: str, *, as_json: bool) -> None:
        self._path = None if path == "-" else Path(path)
        self._layout, self._field, self._settings, self._as_json = layout, field, settings, as_json
        self._preamble = _encode("" if as_json else layout.preamble(field))
        self._stream: BinaryIO | None = None
        self._kept = 0  # bytes of an earlier run

    def resume(self) -> Iterator[tuple[Record, bool]]:
        """Take from the layout each record that has its output already, with whether it failed."""
        if (path := self._path) is None or not path.is_file():
            return
        if self._marker.is_file() and self._marker.read_text("utf-8") not in ("", self._settings):
            raise self._refusal("it was begun with another model, input or flags")
        with path.open("rb") as stream:
            if not self._preamble.startswith(start := stream.read(len(self._preamble))):
                raise self._refusal("its header is not the input's")
            if start != self._preamble:
                return
            self._kept = len(start)
            for written in _complete_records(
                stream, quoted=self._layout.quotes_line_ends and not self._as_json
            ):
                if (record := next(self._layout.records, None)) is None:
                    raise self._refusal("it is longer than the input")
                self._kept += len(written)
                text = written.decode(errors="surrogateescape")
                yield (
                    record,
                    is_failed_row(text)
                    if self._as_json
                    else self._layout.shows_failure(record, text, self._field),
                )

    def write(self, record: Record, result: Result) -> None:
        if self._as_json:
            row = result.to_row()
            self._write(_encode(json_row(self._layout.named_fields(record), row, reserved=[*row, "error"])))
        else:
            self._write(_encode(self._layout.render(record, result, self._field)))

    def finish(self) -> None:
        self._write(b"")
        if self._path is not None:
            with suppress(OSError):
                self._marker.unlink()

    def close(self) -> None:
        if self._stream is not None and self._path is not None:
            with suppress(OSError):  # every write was flushed, so a failure has been reported
                self._stream.close()

    @property
    def _marker(self) -> Path:
        assert self._path is not None
        return self._path.with_name(f".{self._path.name}.job")

    def _write(self, content: bytes) -> None:
        try:
            stream = self._stream or self._open()
            stream.write(content)
            stream.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise FileError(
                f"Cannot write {self._path or 'standard output'}: {error.strerror}. "
                "Check the path and the free space, then run the same command with --resume."
            ) from error

    def _open(self) -> BinaryIO:
        """At the first result, so that a refusal leaves an existing file as it was."""
        if self._path is None:
            self._stream = sys.stdout.buffer
        elif self._kept:
            os.truncate(self._path, self._kept)
            self._stream = self._path.open("ab")
        else:
            self._stream = self._path.open("wb")
        if self._path is not None and self._path.is_file():
            with suppress(OSError):  # it only guards against resuming the wrong job
                self._marker.write_text(self._settings, "utf-8")
        self._stream.write(b"" if self._kept else self._preamble)
        return self._stream

    def _refusal(self, cause: str) -> FileError:
        return FileError(
            f"Cannot resume {self._path}: {cause}. Repeat the first command, or leave out --resume."
        )


def check_destination(output: str, source: Source | None) -> None:
    """Refuse a bad output path before any work is done."""
    with suppress(OSError, ValueError):
        theirs = os.fstat(sys.stdout.fileno()) if output == "-" else Path(output).stat()
        ours = source and (os.fstat(sys.stdin.fileno()) if source.path == "-" else Path(source.path).stat())
        if ours and ours.st_size and os.path.samestat(ours, theirs):
            raise FileError(f"The output would overwrite the input, {source}. Choose another file.")
    if output == "-":
        return
    if (path := Path(output)).suffix == ".gz":
        raise FileError("Output is not compressed. Leave .gz out of its name, or pipe it to gzip.")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise FileError(f"Cannot write {output}. Check the path and its permissions.")


def _complete_records(stream: BinaryIO, *, quoted: bool) -> Iterator[bytes]:
    record = b""
    for line in stream:
        record += line
        if line.endswith(b"\n") and not (quoted and record.count(b'"') % 2):
            yield record
            record = b""


def _encode(text: str) -> bytes:
    """Bytes that could not be decoded, in a row that failed, go out as they came."""
    return text.encode(errors="surrogateescape")
