"""Plain text whose inputs span lines: each paragraph, or the whole file."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from blockdraft.errors import FileError
from blockdraft.files.layout import Layout, OneText, Record
from blockdraft.files.lines import Line
from blockdraft.options import MAX_CHARACTERS
from blockdraft.results import Result
from blockdraft.text.sentences import unwrapped
from blockdraft.text.wrapping import split_at_hard_breaks

_OVER_LIMIT = f"is over the limit of {MAX_CHARACTERS:,} characters for one input"


class Paragraphs(Layout):
    """Text that is read a paragraph at a time. A record's `fields` is the separator before it."""

    format = "text"

    def __init__(self, lines: Iterable[Line], *, keep_layout: bool = False) -> None:
        self._lines = lines
        self.records = (
            _paragraph(group, keep_layout=keep_layout)._replace(fields="\n" * bool(index))
            for index, group in enumerate(_groups(lines))
        )

    def for_model(self, *, summarises: bool, splits_sentences: bool) -> Layout:
        return Paragraphs(self._lines, keep_layout=splits_sentences)

    def render(self, record: Record, result: Result, output_field: str) -> str:
        return f"{record.fields}" + "\n".join(filter(str.strip, result.text.splitlines())) + "\n"

    def split_output(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        """The line after a separator belongs to its record even if it is blank, as after a failure."""
        record: list[bytes] = []
        needed = 1
        for line in lines:
            if len(record) >= needed and not line.strip():
                yield b"".join(record)
                record, needed = [], 2
            record.append(line)
        if len(record) >= needed and record[-1].endswith(b"\n"):
            yield b"".join(record)


class WholeFile(OneText):
    def __init__(self, lines: Iterable[Line], name: str) -> None:
        self._lines = list(_within_limit(lines, name))
        super().__init__(self._text(keep_layout=False))

    def for_model(self, *, summarises: bool, splits_sentences: bool) -> Layout:
        return OneText(self._text(keep_layout=splits_sentences))

    def _text(self, *, keep_layout: bool) -> str | None:
        paragraphs = (_paragraph(group, keep_layout=keep_layout) for group in _groups(self._lines))
        return "\n\n".join(paragraph.text for paragraph in paragraphs) or None


def _groups(lines: Iterable[Line]) -> Iterator[Iterator[Line]]:
    """Group lines into paragraphs lazily, so that a pipe gets its answer at the first blank line."""
    runs = groupby(lines, lambda line: bool(line.error or line.text.strip()))
    return (group for has_text, group in runs if has_text)


def _paragraph(lines: Iterator[Line], *, keep_layout: bool) -> Record:
    """With `keep_layout`, headings and the items of lists keep their own lines."""
    kept: list[Line] = []
    size = -1  # as no break comes before the first line
    for line in lines:
        kept.append(line)
        if line.error:
            return Record(kept[0].number, "", f"In line {line.number:,}: {line.error}")
        if (size := size + len(line.text) + 1) > MAX_CHARACTERS:
            return Record(kept[0].number, "", f"The paragraph {_OVER_LIMIT}. Split it with blank lines.")
    text = "\n".join(line.text.rstrip() for line in kept)
    runs = split_at_hard_breaks(text, ends_sentence=lambda *words: False) if keep_layout else [text]
    return Record(kept[0].number, "\n".join(unwrapped(run.rstrip()) for run in runs).strip())


def _within_limit(lines: Iterable[Line], name: str) -> Iterator[Line]:
    size = -1
    for line in lines:
        if line.error:
            raise FileError(f"Line {line.number:,} of {name}: {line.error}")
        if (size := size + len(line.text) + 1) > MAX_CHARACTERS:
            raise FileError(f"{name} {_OVER_LIMIT}. Split it, or use --unit paragraph.")
        yield line
