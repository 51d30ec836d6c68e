"""The fields of a JSON body, a form or a query. What is wrong with one is refused by its name."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import parse_qsl

import msgspec

from blockdraft.serving.errors import ApiError

# This maps each field that we cannot honour to those of its values that change nothing.
Neutral = Mapping[str, tuple[object, ...]]
Fields = TypeVar("Fields", bound=msgspec.Struct)


def json_fields(body: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body, type=dict[str, Any])
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise ApiError(400, f"The body is not a JSON object in UTF-8: {str(error)[:200]}.") from error


def form_fields(form: bytes) -> list[tuple[str, str]]:
    """Return the names and values of a form or a query, in which a name may repeat."""
    try:
        return parse_qsl(form.decode(), keep_blank_values=True, errors="strict")
    except UnicodeDecodeError as error:
        raise ApiError(400, "The form or query is not valid UTF-8. Encode its text so.") from error


def typed(value: Any) -> Any:
    """Return the number or truth value that a form's text spells, or else the value as it is."""
    if isinstance(value, str):
        with suppress(ValueError, msgspec.DecodeError):
            return msgspec.json.decode(value.lower(), type=bool | int | float)
    return value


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
