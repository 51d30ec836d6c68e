"""The fields of a JSON body, a form or a query. What is wrong with one is refused by its name."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import parse_qsl

import msgspec

from blockdraft.serving.errors import ApiError

# This maps each field that we cannot honour to those of its values that change nothing.
Neutral = Mapping[str, tuple[object, ...]]
Fields = TypeVar("Fields", bound=msgspec.Struct)

MAX_FORM_FIELDS = 512

_LISTS = (
    *("text", "stop", "bad_word", "ignore_tags", "splitting_tags", "non_splitting_tags"),
    "timestamp_granularities",
)
_TEXTS = (
    *("model", "task", "prefix", "target_prefix", "preset", "user", "source_lang", "target_lang"),
    *("language", "prompt"),
)


def json_fields(body: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body, type=dict[str, Any])
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise ApiError(400, f"The body is not a JSON object in UTF-8: {str(error)[:200]}.") from error


def form_fields(form: bytes, texts: int = 0) -> dict[str, Any]:
    """Return the fields of a form or a query, which may have so many `texts`."""
    try:
        pairs = parse_qsl(form.decode(), True, errors="strict", max_num_fields=texts + MAX_FORM_FIELDS)
    except UnicodeDecodeError as error:
        raise ApiError(400, "The form or query is not valid UTF-8. Encode its text so.") from error
    except ValueError as error:
        cause = f"The form or query has more than {texts + MAX_FORM_FIELDS:,} fields"
        raise ApiError(400, f"{cause}. Send several requests.") from error
    return grouped(pairs)


def grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """Return a form's fields, among which a list repeats its name."""
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in _LISTS:
            fields.setdefault(name, []).extend([value] * bool(value or name == "text"))
        else:
            fields[name] = value
    return fields


def typed(fields: dict[str, Any]) -> dict[str, Any]:
    """Read the number or truth value that a text spells, except in a field that takes text."""
    read = dict(fields)
    for name, value in fields.items():
        if isinstance(value, str) and name not in (*_TEXTS, *_LISTS):
            with suppress(ValueError, msgspec.DecodeError):
                read[name] = msgspec.json.decode(value.lower(), type=bool | int | float)
    return read


def without_neutral(fields: dict[str, Any], neutral: Neutral) -> dict[str, Any]:
    """Drop the fields that we cannot honour, and refuse any whose value would change the output."""
    for name, honoured in neutral.items():
        if (value := fields.get(name)) is not None and value not in honoured:
            allowed = "".join(f", or give {msgspec.json.encode(option).decode()}" for option in honoured)
            raise ApiError(400, f"Blockdraft cannot honour `{name}`. Leave it out{allowed}.", name)
    return {name: value for name, value in fields.items() if name not in neutral}


def converted(fields: dict[str, Any], kind: type[Fields]) -> Fields:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        named = re.search(r"`\$\.(\w+)|field `(\w+)`", message := str(error)[:300])
        raise ApiError(400, f"{message}.", named and (named[1] or named[2])) from error


def separated(fields: dict[str, Any], kind: type[Fields]) -> tuple[Fields, dict[str, Any]]:
    """Return the fields that `kind` has, and then the others. One that is null counts as left out."""
    given = {name: value for name, value in fields.items() if value is not None}
    own = {name: given.pop(name) for name in kind.__struct_fields__ if name in given}
    return converted(own, kind), given
