"""Adding fields to a JSON object as text, so that the fields it has keep their bytes."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

# Python's own `splitlines`, among others, would break a row at these, and UTF-8 cannot hold the rest.
_TO_ESCAPE = re.compile("[\x85\u2028\u2029\ud800-\udfff]")
_PUNCTUATION = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder(parse_int=float)  # `int` refuses very long numbers


def parse_object(text: str) -> dict[str, Any] | None:
    try:
        parsed = _DECODER.decode(text)
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None


def dump_object(fields: dict[str, Any]) -> str:
    return _TO_ESCAPE.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(fields, ensure_ascii=False))


def extended(row: str, added: dict[str, Any], reserved: Collection[str]) -> str:
    """Return `row` with fields added, as one line. A field with a reserved name is kept as `input_NAME`."""
    keys, pieces, copied = list(_keys(row)), [], 0
    taken, renamed = {key for key, _, _ in keys}.union(reserved), dict[str, str]()
    for key, start, end in keys:
        if key in reserved:
            while renamed.setdefault(key, key) in taken:
                renamed[key] = f"input_{renamed[key]}"
            pieces += [row[copied:start], json.dumps(renamed[key])]
            copied = end
    pieces += [row[copied : row.rindex("}")], ", " * bool(keys), dump_object(added)[1:], "\n"]
    return "".join(pieces)


def _keys(row: str) -> Iterator[tuple[str, int, int]]:
    """Yield each key of a valid JSON object, with where it starts and ends."""

    def skip(index: int) -> int:
        found = _PUNCTUATION.match(row, index)
        return found.end() if found else index

    start = skip(row.index("{") + 1)
    while row[start] != "}":
        key, end = _DECODER.raw_decode(row, start)
        yield key, start, end
        start = skip(_DECODER.raw_decode(row, skip(end))[1])
