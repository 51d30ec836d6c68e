"""One language has many codes: `DE`, `de_DE`, `deu_Latn`. These functions see through the spelling."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Annotated, NamedTuple

from msgspec import Meta

from blockdraft.options import MAX_CODE
from blockdraft.text.sentences import iso_639_1

Code = Annotated[str, Meta(max_length=MAX_CODE)]  # a language code in a request

_SYNONYMS = {"no": "nb", "fil": "tl"}
_TRADITIONAL_CHINESE = {"tw", "hk", "mo"}


class Tag(NamedTuple):
    language: str
    script: str  # empty for the language's usual one
    region: str

    @classmethod
    def of(cls, code: str) -> "Tag":
        language = _SYNONYMS.get(language := iso_639_1(code), language)
        subtags = re.split("[-_]", code.lower())[1:]
        script = next((subtag for subtag in subtags if len(subtag) == 4), "")
        region = next((subtag for subtag in subtags if len(subtag) != 4), "")
        if language == "zh" and region in _TRADITIONAL_CHINESE:
            script = script or "hant"
        return cls(language, "" if script == _usual_script(language) else script, region)

    @property
    def name(self) -> str:
        """Return the language's name in English."""
        return _names().get(self.language, self.language)


def closest(wanted: str, codes: Iterable[str]) -> str | None:
    """Return the code of the same language and script, preferring the same region and then no region."""
    if wanted in (codes := list(codes)):
        return wanted
    tag = Tag.of(wanted)
    regions = {_known(code).region: code for code in reversed(codes) if _known(code)[:2] == tag[:2]}
    return regions.get(tag.region) or regions.get("") or min(regions.values(), default=None)


_known = cache(Tag.of)  # It is used only for a model's own codes, so that requests cannot fill it.


def _usual_script(language: str) -> str:
    """langcodes remembers all that it parses, so it is given only codes that exist."""
    from langcodes import Language

    return (Language.get(language).maximize().script or "").lower() if language in _names() else ""


@cache
def _names() -> dict[str, str]:
    from langcodes.registry_parser import parse_registry

    entries = (entry for entry in parse_registry() if entry.get("Type") == "language")  # type: ignore[no-untyped-call]
    return {entry["Subtag"]: entry["Description"][0].partition(" (")[0] for entry in entries}
