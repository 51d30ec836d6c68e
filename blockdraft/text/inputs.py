"""A call's inputs, each with what the caller gave for it alone: a target prefix, or a target to score."""

from collections.abc import Iterable, Iterator, Sized
from dataclasses import replace
from typing import TypeVar

from blockdraft.errors import BlockdraftError, InputError, Message, OptionError
from blockdraft.options import Options

First = TypeVar("First")
Second = TypeVar("Second")

_SCORING_OPTIONS = (
    "source_lang",
    "target_lang",
    "task",
    "prefix",
    "truncate",
    "pretokenized",
    "batch_size",
    "batch_tokens",
)


def with_own_options(inputs: Iterable[First], options: Options) -> Iterator[tuple[First, Options]]:
    if isinstance(prefixes := options.target_prefix, str | None):
        return ((source, options) for source in inputs)
    reason = Message("{target_prefix} lists {count} texts. Give one for each input.", count=len(prefixes))
    pairs = _zipped(inputs, prefixes, OptionError(reason))
    return ((source, replace(options, target_prefix=prefix)) for source, prefix in pairs)


def paired(sources: Iterable[str], targets: Iterable[str]) -> Iterator[tuple[str, str]]:
    return _zipped(
        sources, targets, InputError("There are not as many targets as sources. Give one for each.")
    )


def for_scoring(options: Options | None) -> Options:
    """A given target leaves nothing to search or to draft."""
    options = options or Options()
    kept = {name: getattr(options, name) for name in _SCORING_OPTIONS}
    return Options(
        raw=True,
        strict=options.strict,
        drafter="none",
        logprobs=True,
        top_logprobs=options.top_logprobs,
        **kept,
    )


def size_of(pair: tuple[object, Options]) -> int:
    """Return an input's size in characters or ids."""
    parts = pair[0] if isinstance(pair[0], tuple) else pair[:1]
    return sum(len(part) if isinstance(part, str | list) else 1 for part in parts)


def _zipped(
    first: Iterable[First], second: Iterable[Second], mismatch: BlockdraftError
) -> Iterator[tuple[First, Second]]:
    """Lists that differ in length are refused before any work is done."""
    if isinstance(first, Sized) and isinstance(second, Sized) and len(first) != len(second):
        raise mismatch
    others, missing = iter(second), object()
    for item in first:
        if (other := next(others, missing)) is missing:
            raise mismatch
        yield item, other  # type: ignore[misc]
    if next(others, missing) is not missing:
        raise mismatch
