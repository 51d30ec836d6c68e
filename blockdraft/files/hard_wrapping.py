"""Refusing plain text whose lines are pieces of sentences, until `--unit` says how to read it."""

from collections.abc import Iterator
from itertools import chain, islice, pairwise

from blockdraft.errors import FileError
from blockdraft.files.input_file import InputFile
from blockdraft.files.lines import Line
from blockdraft.files.read_ahead import ReadAhead
from blockdraft.text.wrapping import STOP, columns, ends_in_stop, is_unfinished, needed_columns

JUDGED_LINES = 60

_PIPE_SECONDS = 0.25  # A pipe is judged by the lines that arrive this soon after its first.
_JUDGED_CHARACTERS = 250  # Only this much of each line is looked at.
_WRAPPED_COLUMNS = range(20, 161)
_MIN_FILL = 0.7  # With the next word, a wrapped line fills this share of the width.
_MIN_WRAPPED_SHARE = 1 / 3  # The other breaks follow a stop or come before a capital.
_MIN_FULL_SHARE = 0.75  # Lines that only lack capitals and stops are more ragged than wrapped ones.
_MAX_LINES_A_SENTENCE = 10  # Lists of titles, names or queries have hardly a stop.


def unless_wrapped(lines: Iterator[Line], source: InputFile) -> Iterator[Line]:
    """Judge the first lines at once, and return all of them."""
    if source.is_stream:
        ahead = ReadAhead(lines)
        lines, first = iter(ahead), ahead.take(JUDGED_LINES, _PIPE_SECONDS)
    else:
        first = list(islice(lines, JUDGED_LINES))
    if is_hard_wrapped([line.text for line in first]):
        raise FileError(
            f"The sentences of {source} seem to run over several lines. Say what one input is: "
            "--unit paragraph joins the lines of each paragraph, --unit file reads all as one text, "
            "and --unit line takes each line by itself."
        )
    return chain(first, lines)


def is_hard_wrapped(lines: list[str]) -> bool:
    lines = [line[:_JUDGED_CHARACTERS].rstrip() for line in lines]
    widths = sorted(map(columns, filter(None, lines)))
    width = widths[len(widths) * 9 // 10] if widths else 0  # A long URL may stick out.
    breaks = [(line, following.lstrip()) for line, following in pairwise(lines) if line and following]
    inside = [pair for pair in breaks if _is_inside_sentence(*pair)]
    full = sum(needed_columns(*pair) >= _MIN_FILL * width for pair in inside)
    stops = sum(STOP.search(line) is not None for line in lines)
    return (
        width in _WRAPPED_COLUMNS
        and full >= max(1, _MIN_WRAPPED_SHARE * len(breaks), int(_MIN_FULL_SHARE * len(inside)))
        and _MAX_LINES_A_SENTENCE * stops >= len(widths)
    )


def _is_inside_sentence(line: str, following: str) -> bool:
    runs_on = following[0].isalpha() and not following[0].isupper()
    return not ends_in_stop(line) and (runs_on or is_unfinished(line))
