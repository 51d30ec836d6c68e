"""Writing a record for each input, with one writer for each output."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import lock_descriptor

from blockdraft.errors import FileError
from blockdraft.files.input_file import InputFile
from blockdraft.files.journal import Entry, Journal
from blockdraft.files.json_rows import extended
from blockdraft.files.layout import Layout, Record, as_utf8
from blockdraft.results import Result


class Output:
    """A job's output. It is locked at once but changed only by the first result, so a refusal spares it."""

    def __init__(self, path: str, layout: Layout, field: str, *, as_json: bool, may_exist: bool) -> None:
        self.name = "standard output" if path == "-" else path
        self.layout, self.field, self.as_json = layout, field, as_json
        self.preamble = as_utf8("" if as_json else layout.preamble(field))
        self.kept = 0  # the bytes that are kept from an earlier run
        self.journal: Journal | None = None
        self._path, self._started = Path(path), False
        self._is_stdout, self._is_new = path == "-", path != "-" and not os.path.lexists(path)
        self._is_file = path != "-" and (self._path.is_file() or not self._path.exists())
        with self._reporting():
            mode = "a+b" if self._is_file else "wb"
            self.stream: BinaryIO = sys.stdout.buffer if self._is_stdout else self._path.open(mode)  # type: ignore[assignment]
        with suppress(OSError):  # a file system without locks
            if self._is_file and not lock_descriptor(self.stream.fileno(), blocking=False):
                self.stream.close()
                raise FileError(f"Another job is writing {path}. Wait for it to end, or choose another file.")
        if self._is_file and not may_exist and os.fstat(self.stream.fileno()).st_size:
            self.stream.close()
            raise FileError(
                f"{path} is not empty. Give --resume to go on from its end, or --overwrite to replace it."
            )

    def open_journal(self, settings: dict[str, object]) -> None:
        with self._reporting():
            self.journal = Journal(self._path.resolve(), settings) if self._is_file else None

    def render(self, record: Record, result: Result) -> bytes:
        if not self.as_json:
            return self.layout.encode(self.layout.render(record, result, self.field))
        row = result.to_row()
        return as_utf8(extended(self.layout.as_object(record), row, reserved=[*row, "error"]))

    def write(self, record: Record, result: Result) -> None:
        content = self.render(record, result)
        with self._reporting():
            self._start()
            if self.journal:
                self.journal.add(Entry.of(record, content, failed=result.error is not None))
            self.stream.write(content)
            self.stream.flush()

    def finish(self) -> None:
        with self._reporting():
            self._start()
            self.stream.flush()

    def close(self) -> None:
        if self.journal:
            self.journal.close()
        with suppress(OSError):  # every write was flushed, so a failure has been reported
            if self._is_new and not self._started and not self._path.stat().st_size:
                self._path.unlink()
            if not self._is_stdout:
                self.stream.close()

    def _start(self) -> None:
        if self._started:
            return
        self._started = True
        if self._is_file:  # first, so that no record ever stands beside another job's journal
            self.stream.truncate(self.kept)
        if self.journal:
            self.journal.publish()
        self.stream.write(b"" if self.kept else self.preamble)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise FileError(
                f"Cannot write {self.name}: {error.strerror}. "
                "Check the path and the free space, then run the same command with --resume."
            ) from error


def check_destination(output: str, inputs: Iterable[InputFile | None]) -> None:
    """Refuse a bad output path before any work is done. No flag lets it replace an input or a model."""
    from blockdraft.bundle.staging import belongs_to_bundle  # This is too slow to import for `--help`.

    if output == "-" and sys.stdout is None:
        raise FileError("Standard output is closed. Send it to a file or a pipe.")
    for source in filter(None, inputs):
        with suppress(OSError, ValueError):
            theirs = os.fstat(sys.stdout.fileno()) if output == "-" else Path(output).stat()
            ours = os.fstat(source.stdin().fileno()) if source.path == "-" else Path(source.path).stat()
            if ours.st_size and os.path.samestat(ours, theirs):
                raise FileError(f"The output would overwrite the input, {source}. Choose another file.")
    if output == "-":
        return
    if (path := Path(output)).suffix == ".gz":
        raise FileError("Output is not compressed. Leave .gz out of its name, or pipe it to gzip.")
    if belongs_to_bundle(Path(os.path.realpath(path))):
        raise FileError(f"{output} is a part of a bundle. Choose another file.")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise FileError(f"Cannot write {output}. Check the path and its permissions.")
