"""A bounded random choice of the user's lines, and going through them for a bounded time."""

import random
import time
from collections.abc import Iterable, Iterator
from itertools import islice, repeat, zip_longest
from typing import NamedTuple, TypeVar

from blockdraft.errors import CalibrationError, InputError
from blockdraft.files.reader import iter_texts
from blockdraft.files.source import Source
from blockdraft.runtime.generator import Generator
from blockdraft.runtime.options import Options
from blockdraft.runtime.text.sentences import has_words

_LINES_READ = 200_000
_LINES_KEPT = 2000

Item = TypeVar("Item")


class Sample(NamedTuple):
    source: str
    reference: str | None


def read_samples(sources: Source, references: Source | None) -> list[Sample]:
    """Shuffled, so that any start of the list is a fair sample."""
    kept: list[Sample] = []
    chooser, count = random.Random(0), 0
    lines = iter_texts(sources)
    pairs = zip_longest(lines, iter_texts(references)) if references else zip(lines, repeat(None))
    for number, (source, reference) in enumerate(islice(pairs, _LINES_READ)):
        if source is None or (references and reference is None):
            short, long = (sources, references) if source is None else (references, sources)
            raise CalibrationError(
                f"{short} ends after {number:,} lines and {long} does not. "
                "Give one reference for each sample."
            )
        if has_words(source):
            count += 1
            if len(kept) < _LINES_KEPT:
                kept.append(Sample(source, reference))
            elif (slot := chooser.randrange(count)) < _LINES_KEPT:
                kept[slot] = Sample(source, reference)
    if not kept:
        raise CalibrationError(f"{sources} holds no text. Give a file with one input a line.")
    kept = list({it.source: it for it in kept}.values())  # a copy would let a search see its own test
    chooser.shuffle(kept)
    return kept


def decodable(samples: list[Sample], generator: Generator, options: Options) -> list[Sample]:
    usable, refusal = [], None
    for sample in samples:
        try:
            generator.prompter.build(sample.source, options)
            usable.append(sample)
        except InputError as error:
            refusal = error
    if not usable:
        raise CalibrationError(f"No sample can be decoded. {refusal}")
    return usable


def for_seconds(items: Iterable[Item], seconds: float, least: int = 1) -> Iterator[Item]:
    """Stops when one more item, at the pace so far, would overrun."""
    start = time.monotonic()
    for count, item in enumerate(items, 1):
        yield item
        if count >= least and (time.monotonic() - start) * (count + 1) / count > seconds:
            return
