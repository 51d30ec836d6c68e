"""CSV and TSV, as spreadsheets save them and as scripts write them."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice

from blockdraft.errors import FileError
from blockdraft.files.json_rows import dump_object
from blockdraft.files.layout import Layout, Record, field_is_taken, find_field, no_such_field
from blockdraft.files.lines import MAX_LINE_CHARACTERS, Line
from blockdraft.results import Result

DELIMITERS = ",;\t|"

_TITLE_ROWS = 20  # This many rows may stand above the header.
_FORMULA_STARTS = ("=", "+", "-", "@")
_MIN_ROW_SHARE = 0.75  # Two quotes are stray if this share of the lines between them look like rows.
_INCHES = re.compile(r'\d"\s*\Z')


class Table(Layout):
    format = "table"

    def __init__(
        self, lines: Iterator[Line], name: str, field: str | None, delimiters: str, *, with_bom: bool
    ) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_LINE_CHARACTERS))
        self._lines, self._name, self._with_bom = lines, name, with_bom
        self._titles: list[str] = []
        widest: list[str] = []
        for line in islice(lines, _TITLE_ROWS + 1):
            if line.error:
                raise FileError(f"Line {line.number} of {name}: {line.error}")
            splits = sorted(
                ((_cells(line.text, sep), sep) for sep in delimiters), key=lambda pair: -len(pair[0])
            )
            for cells, delimiter in splits if field is not None else ():
                if (found := find_field(field or "", cells)) is not None:
                    self._header, self._delimiter, self._column = cells, delimiter, cells.index(found)
                    self.records = self._records()
                    return
            widest = max(widest, [cell for cell in splits[0][0] if cell], key=len)
            self._titles.append(line.text)
            if field is None and len(widest) > 1:
                break
        if self._titles:
            raise no_such_field(name, field, widest)
        self._header, self._delimiter, self._column, self.records = [], ",", 0, iter(())

    def preamble(self, output_field: str) -> str:
        if find_field(output_field, self._header) is not None:
            raise field_is_taken(self._name, "column", output_field)
        titles = "".join(f"{title}\r\n" for title in self._titles)
        # Excel reads UTF-8 only after a BOM, and a file that was not plain UTF-8 probably came from it.
        return (
            "\ufeff" * self._with_bom + titles + self._row([*self._header, output_field])
            if self._header
            else ""
        )

    def render(self, record: Record, result: Result, output_field: str) -> str:
        if not record.fields and not record.error:
            return "\r\n"
        width, is_formula = len(self._header), result.text.lstrip().startswith(_FORMULA_STARTS)
        cells = record.fields + [""] * (width - len(record.fields))
        return self._row([*cells[:width], "'" * is_formula + result.text, *cells[width:]])

    def as_object(self, record: Record) -> str:
        named: dict[str, str] = {}
        for index, cell in enumerate(record.fields):
            name = self._header[index] if index < len(self._header) else ""
            named[name if name and name not in named else f"column_{index + 1}"] = cell
        return dump_object(named)

    def split_output(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        row, quotes = [], 0
        for line in lines:
            row.append(line)
            quotes += line.count(b'"')
            if line.endswith(b"\n") and not quotes % 2:
                yield b"".join(row)
                row.clear()

    def _records(self) -> Iterator[Record]:
        """No line is parsed more than three times."""
        first = next(self._lines, None)
        while first is not None:
            taken = [first]
            cells = self._parse(self._feed(taken))
            if cells is not None and not self._swallows_rows(taken, cells):
                warning = None
                if any(self._fits(line) for line in taken[1:-1]) and '"' not in "".join(cells):
                    warning = (
                        f"The quote in this line ends in line {taken[-1].number}, so all between is one "
                        "cell. If those are rows, remove the quote."
                    )
                yield self._record(taken, cells, warning)
                first = next(self._lines, None)
                continue
            warning = "A quote in this line is not closed, so it is read as text. Close it or remove it."
            yield self._record([first], first.text.split(self._delimiter), warning if taken[1:] else None)
            for line in taken[1:-1]:
                cells = self._parse([line.text])
                yield self._record([line], line.text.split(self._delimiter) if cells is None else cells)
            first = taken[-1] if taken[1:] else next(self._lines, None)  # it may open a quote of its own

    def _parse(self, lines: Iterable[str]) -> list[str] | None:
        with suppress(csv.Error):
            return next(csv.reader(lines, delimiter=self._delimiter, strict=True), [])
        return None

    def _record(self, lines: list[Line], cells: list[str], warning: str | None = None) -> Record:
        error = next((line.error for line in lines if line.error), None)
        while len(cells) > len(self._header) and not cells[-1]:
            cells.pop()
        if len(cells) > len(self._header) and error is None:
            error = "The row has more cells than the header. Put its text in quotes."
        text = cells[self._column] if self._column < len(cells) else ""
        return Record(lines[0].number, text, error, cells, warning)

    def _swallows_rows(self, lines: list[Line], cells: list[str]) -> bool:
        """Return whether a stray quote has met another, which is valid CSV too."""
        if len(lines) == 1:
            return False
        if len(cells) != len(self._header) and self._fits(lines[0]):
            return True
        if any('"' in cell for cell in cells):  # it was doubled, by a writer that knows how to quote
            return False
        if len(self._header) == 1:
            return _INCHES.search(lines[-1].text) is not None
        fits = [self._fits(line) for line in lines if line.text.strip()]
        return sum(fits) >= _MIN_ROW_SHARE * len(fits)

    def _fits(self, line: Line) -> bool:
        """Return whether a line looks like a whole row. A comma or semicolon before a space may be prose."""
        count = line.text.count(self._delimiter)
        in_prose = 0 if self._delimiter == "\t" else line.text.count(f"{self._delimiter} ")
        if count == 1 and line.text.endswith(",") and line.text[-2:-1].isalpha():  # as in "Dear Sir,"
            return False
        return bool(line.text.strip()) and count - in_prose == len(self._header) - 1

    def _feed(self, taken: list[Line]) -> Iterator[str]:
        """Yield the line in `taken`, then as many more as an open quote asks for, within the limit."""
        size = 0
        while (size := size + len(taken[-1].text) + 1) <= MAX_LINE_CHARACTERS + 1:
            yield taken[-1].text + "\n"
            if (line := next(self._lines, None)) is None:
                return
            taken.append(line)

    def _row(self, cells: list[str]) -> str:
        csv.writer(stream := io.StringIO(), delimiter=self._delimiter).writerow(cells)
        return stream.getvalue()


def tsv_delimiters(
    lines: Iterator[Line], field: str | None, *, is_stream: bool
) -> tuple[str, Iterator[Line]]:
    """Return the delimiters to try, and the lines again. Where there are tabs, a comma is only text."""
    first: list[Line] = []
    for line in islice(lines, _TITLE_ROWS + 1):
        first.append(line)
        if field is not None and find_field(field, _cells(line.text, "\t")) is not None:
            return "\t", chain(first, lines)
        if is_stream and any(find_field(field or "", _cells(line.text, sep)) for sep in DELIMITERS):
            break
    has_tabs = ["\t" in line.text for line in first if line.text]
    return "\t" if 2 * sum(has_tabs) > len(has_tabs) else DELIMITERS, chain(first, lines)


def _cells(text: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([text], delimiter=delimiter), [])
    return text.split(delimiter)
