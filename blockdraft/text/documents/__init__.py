"""A document is a skeleton, which passes through unchanged, and segments, which the model reads."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from blockdraft.text.markup import segments
from blockdraft.text.sentences import is_sentence


class Segment(NamedTuple):
    text: str


Reader = Callable[[str], Iterable[str | Segment]]
Splitter = Callable[[str], list[str]]


def read_document(
    text: str, *, protect: bool, split: Splitter | None, reader: Reader | None = None
) -> Iterator[str | Segment]:
    """Yield the skeleton's strings and the segments, in order. Together they spell `text`."""
    if protect:
        pieces: Iterable[tuple[str, bool]] = segments(text, split)
    else:
        pieces = ((piece, is_sentence(piece)) for piece in (split(text) if split else [text]))
    return (Segment(piece) if is_read else piece for piece, is_read in pieces)
