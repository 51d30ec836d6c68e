"""Limits on what a request holds. Each is a quick count, made before any text is parsed or tokenised."""

from itertools import chain, islice

import regex

from blockdraft.options import Options
from blockdraft.serving.errors import ApiError
from blockdraft.serving.settings import Settings

# Each kind has a pattern for where one starts, and a limit for every 1,024 of `max_inputs`.
_COUNTED = {
    "tags and entities": (regex.compile("[<&]"), 20_000),
    "placeholders and emoji": (regex.compile(r"[{%\p{Extended_Pictographic}]"), 10_000),
    "sentence ends and line breaks": (regex.compile(r"[.!?]\s|\n|\r(?!\n)|(?![.!?])\p{STerm}"), 20_000),
}
_ALTERNATIVES_PER_INPUT = 4
_CHARACTERS_PER_BYTE = 2


def require_inputs(count: int, settings: Settings, field: str, alternatives: int = 0) -> None:
    """Each input lists so many `alternatives` for each of its tokens."""
    if count > settings.max_inputs:
        cause = f"`{field}` has more than {settings.max_inputs} inputs"
        raise ApiError(
            400, f"{cause}, counting each sentence, beam and sample. Send several requests.", field
        )
    if count * alternatives > (most := _ALTERNATIVES_PER_INPUT * settings.max_inputs):
        cause = f"The inputs times their alternative tokens are more than {most:,}"
        raise ApiError(400, f"{cause}. Ask for fewer log-probabilities, or send several requests.")


def require_size(texts: list[str], options: Options, settings: Settings, field: str) -> None:
    """A text counts once for each of its outputs, and a prefix once for each text."""
    outputs = options.num_hypotheses
    require_inputs(len(texts) * outputs, settings, field)
    prefixes = (len(each) for each in (options.prefix, options.target_prefix) if isinstance(each, str))
    if (sum(map(len, texts)) + len(texts) * sum(prefixes)) * outputs > (
        most := _CHARACTERS_PER_BYTE * settings.max_body_bytes
    ):
        raise _too_many(field, most, "characters, with its prefixes")
    for kind, (pattern, limit) in _COUNTED.items():
        most = limit * max(settings.max_inputs, 1024) // 1024
        found = chain.from_iterable(map(pattern.finditer, texts))
        if next(islice(found, most // outputs, None), None):
            raise _too_many(field, most, kind)


def _too_many(field: str, most: int, kind: str) -> ApiError:
    return ApiError(
        400,
        f"`{field}` has more than {most:,} {kind}, counted for each output. Send several requests.",
        field,
    )
