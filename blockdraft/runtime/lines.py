"""Reading one input a line."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import TextIO

import click

from blockdraft.errors import BlockdraftError

_UTF16_MARKS = ("\udcff\udcfe", "\udcfe\udcff")  # its byte-order marks, read as UTF-8


@contextmanager
def open_lines(path: str) -> Iterator[Iterator[str]]:
    """Bytes that are not UTF-8 are passed on as surrogates, so that only their own line fails."""
    try:
        stream = click.open_file(path, "rb")
    except OSError as error:
        raise BlockdraftError(f"Cannot read {path}: {error.strerror}. Give a text file.") from error
    with stream:
        text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")
        try:
            yield _lines(text, path)
        finally:
            text.detach()  # standard input is not ours to close


def read_lines(path: str, limit: int | None) -> list[str]:
    with open_lines(path) as lines:
        texts = list(islice(lines, limit))
    if not any(text.strip() for text in texts):
        raise BlockdraftError(f"{path} holds no text. Give a file with one input a line.")
    return texts


def _lines(stream: TextIO, path: str) -> Iterator[str]:
    for index, line in enumerate(stream):
        # In UTF-16 even the line ends would be misread, so this is no fault of one line.
        if index == 0 and (line.startswith(_UTF16_MARKS) or 4 * line.count("\0") > len(line)):
            raise BlockdraftError(f"{path} is not UTF-8 text; it looks like UTF-16. Save it as UTF-8.")
        yield line.removesuffix("\n")
