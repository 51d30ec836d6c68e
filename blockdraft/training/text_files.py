"""The user's training text is checked in one pass before any work, and then read as a stream."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

import xxhash

from blockdraft.errors import TrainingError
from blockdraft.files.input_file import InputFile
from blockdraft.files.reader import iter_texts
from blockdraft.text.sentences import has_words

MIN_LINES = 100
_HELD_OUT_LINES = 300
_HELD_OUT_CHARACTERS = 40_000  # Held-out lines are distilled first, so fewer long ones are held out.


class Line(NamedTuple):
    number: int
    source: str
    target: str | None


@dataclass(frozen=True)
class TextFiles:
    sources: InputFile
    targets: InputFile | None
    digest: str
    length: int
    held_out: list[Line]

    @classmethod
    def survey(cls, sources: InputFile, targets: InputFile | None) -> "TextFiles":
        """Hold out the sources with the lowest hashes: they tend to be held out from any other file too."""
        digest, length = xxhash.xxh3_64(), 0
        lowest: list[tuple[int, str, int]] = []  # This heap orders distinct sources by their negated hash.
        members: set[str] = set()
        for line in _read(sources, targets, quiet=False):
            length = line.number
            digest.update(
                ascii(line).encode()
            )  # Stored corpora are found by this, so `Line` must not change.
            if line.source and line.source not in members:
                members.add(line.source)
                rank = -xxhash.xxh3_64_intdigest(ascii(line.source).encode())
                heapq.heappush(lowest, (rank, line.source, line.number))
                if len(lowest) > 10 * _HELD_OUT_LINES:
                    members.remove(heapq.heappop(lowest)[1])
        if len(lowest) < MIN_LINES:
            raise TrainingError(
                f"{sources} has {len(lowest)} different lines of text, which is too little to train on. "
                f"Give at least {MIN_LINES}; a good drafter needs tens of thousands."
            )
        held_out: list[Line] = []
        characters = 0
        for _, source, number in heapq.nlargest(len(lowest) // 10, lowest):
            if characters < _HELD_OUT_CHARACTERS or len(held_out) < MIN_LINES // 10:
                held_out.append(Line(number, source, None))
                characters += len(source)
        return cls(sources, targets, digest.hexdigest(), length, held_out)

    def progress(self, number: int) -> str:
        return f"{number:,} of {self.length:,} lines"

    def training_lines(self, after: int) -> Iterator[Line]:
        held_out = {line.source for line in self.held_out}
        for line in _read(self.sources, self.targets, quiet=True):
            if line.number > after and line.source and line.target != "" and line.source not in held_out:
                yield line


def _read(sources: InputFile, targets: InputFile | None, *, quiet: bool) -> Iterator[Line]:
    if targets is None:
        yield from (Line(number, text, None) for number, text in enumerate(_lines(sources, quiet=quiet), 1))
        return
    for number, (source, target) in enumerate(
        zip_longest(_lines(sources, quiet=quiet), _lines(targets, quiet=quiet)), 1
    ):
        if source is None or target is None:
            counts = [sum(1 for _ in _lines(path, quiet=True)) for path in (sources, targets)]
            raise TrainingError(
                f"{sources} has {counts[0]:,} lines and {targets} has {counts[1]:,}. "
                "Give one target for each source, or leave out --targets to have them generated."
            )
        yield Line(number, source, target)


def _lines(source: InputFile, *, quiet: bool) -> Iterator[str]:
    if source.is_stream:
        raise TrainingError(f"{source} is a stream, and training reads its text twice. Save it to a file.")
    return (line if has_words(line) else "" for line in iter_texts(source, quiet=quiet))
