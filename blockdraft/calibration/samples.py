"""A bounded random sample of the user's lines or recordings, and iteration under a time limit."""

import logging
import random
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice, repeat, zip_longest
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from blockdraft.errors import CalibrationError, FileError, InputError
from blockdraft.files.input_file import InputFile
from blockdraft.files.reader import iter_texts, open_source
from blockdraft.files.recordings import list_recordings
from blockdraft.generator import Generator
from blockdraft.options import Options
from blockdraft.speech.audio import RATE, Samples
from blockdraft.speech.windows import windows
from blockdraft.text.sentences import has_words

logger = logging.getLogger(__name__)

_MAX_LINES_READ = 200_000
_MAX_LINES_KEPT = 2000
_MAX_WINDOWS = 120  # The speech that is held in memory would fill so many windows.
_MAX_REFERENCE_WINDOWS = 10  # A recording with a reference cannot be cut, and is decoded many times.

Item = TypeVar("Item")


class Sample(NamedTuple):
    source: str  # This is the text, or the name of a recording.
    reference: str | None
    audio: Samples | None = None

    @property
    def input(self) -> str | Samples:
        return self.source if self.audio is None else self.audio


def read_samples(
    sources: InputFile, references: InputFile | None, lines: Iterable[str] | None = None
) -> list[Sample]:
    """Return distinct samples in random order, so that any prefix of the list is a fair sample.

    They are the lines of `sources`, unless `lines` are given.
    """
    kept: list[Sample] = []
    rng, count = random.Random(0), 0
    lines = iter_texts(sources) if lines is None else lines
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


def read_recordings(sources: InputFile, references: InputFile | None, window: int) -> list[Sample]:
    """Read a folder, a recording, or a table of recordings. Without references, a sample is a window."""
    folder = Path(sources.path).parent
    if sources.is_plain_text:
        paths = list(map(str, list_recordings([sources.path])))
        named, folder = read_samples(sources, references, paths), Path()
    else:
        with suppress(FileError):
            open_source(texts := replace(sources, field="text"))
            references = references or texts
        named = read_samples(replace(sources, field=sources.field or "audio"), references)
    samples, room, share = list[Sample](), _MAX_WINDOWS * window, max(_MAX_WINDOWS // len(named), 1)
    for name, reference, _ in named:
        try:
            parts = list(
                islice(windows(folder / name, window), _MAX_REFERENCE_WINDOWS + 1 if references else share)
            )
            if references and len(parts) > _MAX_REFERENCE_WINDOWS:
                limit = f"{_MAX_REFERENCE_WINDOWS * window / RATE:g} s"
                raise InputError(f"It lasts over about {limit}. Split it, or give no references.")
            if reference == "":
                raise InputError("It has no reference. Add one.")
        except InputError as error:
            logger.warning("%s is left out: %s", folder / name, error)
            continue
        samples += [
            Sample(name, reference, part) for part in ([np.hstack(parts)] if reference and parts else parts)
        ]
        if (room := room - sum(map(len, parts))) <= 0:
            break
    if not samples:
        raise CalibrationError(
            f"{sources} has no sound that can be used. Give a folder of recordings, or a JSON Lines or CSV "
            "file that names them in a field `audio`."
        )
    random.Random(0).shuffle(samples)
    return samples


def decodable(samples: list[Sample], generator: Generator, options: Options) -> list[Sample]:
    usable, last_error = [], None
    for sample in samples:
        try:
            if sample.audio is None:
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
