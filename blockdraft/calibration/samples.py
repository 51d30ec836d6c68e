"""A bounded random sample of the user's lines, and iteration under a time limit."""

import random
import time
from collections.abc import Iterable, Iterator
from itertools import islice, repeat, zip_longest
from typing import NamedTuple, TypeVar

from blockdraft.errors import CalibrationError, InputError
from blockdraft.files.input_file import InputFile
from blockdraft.files.reader import iter_texts
from blockdraft.generator import Generator
from blockdraft.options import Options
from blockdraft.text.sentences import has_words

_MAX_LINES_READ = 200_000
_MAX_LINES_KEPT = 2000

Item = TypeVar("Item")


class Sample(NamedTuple):
    source: str
    reference: str | None


def read_samples(sources: InputFile, references: InputFile | None) -> list[Sample]:
    """Return distinct samples in random order, so that any prefix of the list is a fair sample."""
    kept: list[Sample] = []
    rng, count = random.Random(0), 0
    lines = iter_texts(sources)
    pairs = zip_longest(lines, iter_texts(references)) if references else zip(lines, repeat(None))
    for number, (source, reference) in enumerate(islice(pairs, _MAX_LINES_READ)):
        if source is None or (references and reference is None):
            short, long = (sources, references) if source is None else (references, sources)
            raise CalibrationError(
                f"{short} ends after {number:,} lines and {long} does not. "
                "Give one reference for each sample."
            )
        if has_words(source):
            count += 1
            if len(kept) < _MAX_LINES_KEPT:
                kept.append(Sample(source, reference))
            elif (slot := rng.randrange(count)) < _MAX_LINES_KEPT:
                kept[slot] = Sample(source, reference)
    if not kept:
        raise CalibrationError(f"{sources} holds no text. Give a file with one input a line.")
    kept = list({sample.source: sample for sample in kept}.values())  # duplicates would leak into validation
    rng.shuffle(kept)
    return kept


def decodable(samples: list[Sample], generator: Generator, options: Options) -> list[Sample]:
    usable, last_error = [], None
    for sample in samples:
        try:
            generator.prompter.build(sample.source, options)
            usable.append(sample)
        except InputError as error:
            last_error = error
    if not usable:
        raise CalibrationError(f"No sample can be decoded. {last_error}")
    return usable


def for_seconds(items: Iterable[Item], seconds: float, min_items: int = 1) -> Iterator[Item]:
    """Yield items until one more, at the pace so far, would overrun the time."""
    start = time.monotonic()
    for count, item in enumerate(items, 1):
        yield item
        if count >= min_items and (time.monotonic() - start) * (count + 1) / count > seconds:
            return
