"""The hidden file beside an output, which lets `--resume` prove that it continues the same job.

A line of JSON settings is followed by an entry for each record, which is written before the record is.
"""

import json
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple, TextIO

import xxhash

from blockdraft.files.json_rows import parse_object
from blockdraft.files.layout import Record

JOURNAL_VERSION = 3
VERSION = "version of Blockdraft"  # This and the next two are names of settings.
ENGINE = "engine"  # It may change, but that changes how low precisions round.
CARRIED_OVER = "release that began it"


class Entry(NamedTuple):
    input: str  # This and `output` are checksums.
    output: str
    status: str  # `ok` or `failed`

    @classmethod
    def of(cls, record: Record, written: bytes, *, failed: bool) -> "Entry":
        read = json.dumps([record.text, record.fields, record.error is None]).encode()
        return cls(
            xxhash.xxh3_64_hexdigest(read), xxhash.xxh32_hexdigest(written), "failed" if failed else "ok"
        )


def journal_path(output: Path) -> Path:
    return output.with_name(f".{output.name}.job")


class Journal:
    """Entries go to a new file, which replaces the stored one only at `publish`."""

    def __init__(self, output: Path, settings: dict[str, object]) -> None:
        self._path, self._files = journal_path(output), ExitStack()
        self._unpublished = output.with_name(f".{output.name}.job.new")
        self._stored: Iterator[str] = iter(())
        self._new: TextIO | None = None
        with suppress(OSError):
            self._stored = self._files.enter_context(self._path.open(encoding="ascii", errors="replace"))
        self.stored_line = next(self._stored, "")
        self.stored_settings = parse_object(self.stored_line)  # If this is None, there are no entries.
        with suppress(OSError):  # an output may be writable in a folder that is not
            self._unpublished.unlink(missing_ok=True)  # If it were a link, its target would be cut.
            self._new = self._unpublished.open("x", encoding="ascii")
            self._new.write(json.dumps(settings) + "\n")

    def next_stored(self) -> Entry | None:
        line = next(self._stored, "")
        return Entry(*line.split()) if line.endswith("\n") and len(line.split()) == 3 else None

    def add(self, entry: Entry) -> None:
        if self._new is not None:
            self._new.write(" ".join(entry) + "\n")
            self._new.flush()

    def publish(self) -> None:
        self._files.close()
        if self._new is not None:
            self._new.close()
            self._new = self._unpublished.replace(self._path).open("a", encoding="ascii")

    def close(self) -> None:
        self._files.close()
        if self._new is not None:
            with suppress(OSError):  # every entry was flushed, so a failure has been reported
                self._new.close()
            self._unpublished.unlink(missing_ok=True)
