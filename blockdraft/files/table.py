"""CSV and TSV, as spreadsheets save them and as scripts write them."""

import csv
import io
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from blockdraft.errors import FileError
from blockdraft.files.layout import Layout, Record, find_field, no_such_field
from blockdraft.files.lines import MAX_LINE_CHARACTERS, Line
from blockdraft.runtime.results import Result

_TITLE_ROWS = 20  # may stand above the header
_FORMULA_STARTS = ("=", "+", "-", "@")


class Table(Layout):
    quotes_line_ends = True

    def __init__(
        self, lines: Iterator[Line], name: str, field: str | None, delimiters: str, *, with_bom: bool
    ) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_LINE_CHARACTERS))
        self._lines, self._name, self._with_bom = lines, name, with_bom
        self._unread: deque[Line] = deque()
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
            raise FileError(
                f"{self._name} has a column {output_field!r} already. Name another with --output-field."
            )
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

    def named_fields(self, record: Record) -> dict[str, Any]:
        named: dict[str, Any] = {}
        for index, cell in enumerate(record.fields):
            name = self._header[index] if index < len(self._header) else ""
            named[name if name and name not in named else f"column_{index + 1}"] = cell
        return named

    def _records(self) -> Iterator[Record]:
        while (first := self._next_line()) is not None:
            taken = [first]
            try:
                cells = next(csv.reader(self._feed(taken), delimiter=self._delimiter, strict=True), [])
                if len(taken) > 1 and len(cells) != len(self._header) and self._fits(first):
                    raise csv.Error  # a stray quote has met another
            except csv.Error:  # then quotes are text, and the lines that one swallowed are read again
                self._unread.extendleft(reversed(taken[1:]))
                taken, cells = [first], first.text.split(self._delimiter)
            error = next((line.error for line in taken if line.error), None)
            while len(cells) > len(self._header) and not cells[-1]:
                cells.pop()
            if len(cells) > len(self._header) and error is None:
                error = "The row has more cells than the header. Put its text in quotes."
            text = cells[self._column] if self._column < len(cells) else ""
            yield Record(first.number, text, error, cells)

    def _fits(self, line: Line) -> bool:
        return line.text.count(self._delimiter) + 1 == len(self._header)

    def _feed(self, taken: list[Line]) -> Iterator[str]:
        """The first of `taken`, then as many more lines as an open quote asks for, within the limit."""
        size = 0
        while (size := size + len(taken[-1].text) + 1) <= MAX_LINE_CHARACTERS + 1:
            yield taken[-1].text + "\n"
            if (line := self._next_line()) is None:
                return
            taken.append(line)

    def _next_line(self) -> Line | None:
        return self._unread.popleft() if self._unread else next(self._lines, None)

    def _row(self, cells: list[str]) -> str:
        csv.writer(stream := io.StringIO(), delimiter=self._delimiter).writerow(cells)
        return stream.getvalue()


def _cells(text: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([text], delimiter=delimiter), [])
    return text.split(delimiter)
