"""Deciding what a model is for. A checkpoint does not say, so this goes by its family, name and prefixes."""

import re
from contextlib import suppress
from functools import cache
from itertools import takewhile
from pathlib import Path

import msgspec
from msgspec.structs import replace

from blockdraft.bundle.manifest import OTHER, Manifest, Purpose, Task, WordTables
from blockdraft.errors import OptionError

_SUMMARISATION = Purpose("summarisation")
_GIVEN = re.compile(r"other|summari[sz]ation|translation(?::(\w*)-(\w*))?")
_VERB = re.compile(r"translat|summar")
_PAIR = re.compile(r"\b(\w{1,40}) (?:in)?to (\w{1,40})")
_SUMMARISER_NAME = re.compile(r"summar|(?:^|[-_/])(?:cnn|xsum|samsum)", re.IGNORECASE)
_OPUS_NAME = re.compile(r"opus-mt-(?:tc-big-|tc-base-)?(?!tc-)(\w+)-(\w+)")


def with_purposes(manifest: Manifest, folder: Path, given: Purpose | None = None) -> Manifest:
    """Decide the purpose of every task. `given` is the user's word on the bundle's own task."""
    model = _purpose_of_model(manifest, folder)

    def decided(name: str | None, prefix: str) -> Purpose:
        purpose = overruled(overruled(model, asked_by(name or "")), asked_by(prefix))
        is_own = (name, prefix) == (manifest.origin.task, manifest.text.prefix)
        return overruled(purpose, given) if is_own else purpose

    def with_purpose(name: str | None, task: Task) -> Task:
        return replace(task, purpose=decided(name, task.prefix))

    return replace(
        manifest,
        purpose=decided(manifest.origin.task, manifest.text.prefix),
        tasks={name: with_purpose(name, task) for name, task in manifest.tasks.items()},
        base_task=with_purpose(None, manifest.base_task),
    )


def asked_by(instruction: str) -> Purpose | None:
    """Return the purpose that a prefix, an instruction or a task's name asks for, if it asks for one."""
    words = instruction.lower().replace("_", " ")
    if (verb := _VERB.search(words)) is None:
        return None
    if verb[0] == "summar":
        return _SUMMARISATION
    if (pair := _PAIR.search(words, verb.start())) is None:
        return Purpose("translation")
    # A short word is a code only beside another, so that "translate it to German" does not name Italian.
    code_of = _standard_code if max(map(len, pair.groups())) <= 3 else _codes_by_name().get
    return Purpose("translation", code_of(pair[1]), code_of(pair[2]))


def overruled(purpose: Purpose, asked: Purpose | None) -> Purpose:
    """Return `asked`, unless it is missing or only repeats the kind of `purpose` without its languages."""
    return purpose if asked is None or asked == Purpose(purpose.kind) else asked


def parse_purpose(given: str) -> Purpose:
    """Read the value of `--purpose`."""
    if (found := _GIVEN.fullmatch(given.lower())) is None:
        remedy = "Give translation, summarisation or other, or a pair of languages as in translation:en-de"
        raise OptionError.invalid("purpose", given, remedy)
    if not found[0].startswith("translation"):
        return OTHER if found[0] == "other" else _SUMMARISATION
    source, target = found.groups("")
    if any(code and not _standard_code(code) for code in (source, target)):
        raise OptionError.invalid("purpose", given, "Name its languages by ISO 639 codes, such as en and de")
    return Purpose("translation", _standard_code(source), _standard_code(target))


def _purpose_of_model(manifest: Manifest, folder: Path) -> Purpose:
    """Return what the model does with no task and no prefix."""
    family, text = manifest.model.family, manifest.text
    if manifest.speech:
        return Purpose("transcription")
    if family == "fairseq" and text.before:  # Of fairseq's models, only BART starts a source with a token.
        family = "bart"
    if family not in ("marian", "m2m_100", "fairseq"):  # The other families are also tuned to summarise.
        has_minimum_length = family == "bart" and manifest.rules.min_new_tokens > 0
        if family == "pegasus" or has_minimum_length or _SUMMARISER_NAME.search(manifest.origin.name):
            return _SUMMARISATION
        if family != "mbart" and not (text.languages and len(text.languages.tokens) > 1):
            return OTHER
    codes = (_standard_code((name or "").lower()) for name in _stated_pair(manifest, folder))
    # Marian also names groups of languages, such as `mul` and `gem`, and those have no code of two letters.
    source, target = (code if code and len(code) == 2 else None for code in codes)
    return Purpose("translation", source, target)


def _stated_pair(manifest: Manifest, folder: Path) -> tuple[str | None, str | None]:
    """Return the languages that the tokenizer or the checkpoint's name states."""
    if manifest.text.kind == "moses":
        with suppress(OSError, msgspec.DecodeError):  # Loading the tokenizer reports a damaged file.
            content = (folder / manifest.text.files["vocabulary"].name).read_bytes()
            tables = msgspec.json.decode(content, type=WordTables)
            if tables.source_language != tables.target_language:  # Both are `en` if none was named.
                return tables.source_language, tables.target_language
    origin, named = manifest.origin, _OPUS_NAME.search(manifest.origin.name)
    return origin.source_language or (named and named[1]), origin.target_language or (named and named[2])


def _standard_code(code: str) -> str | None:
    """Return the shortest ISO 639 code for the same language, or None if `code` is not such a code."""
    if not re.fullmatch("[a-z]{2,3}", code):
        return None
    import langcodes

    if not langcodes.tag_is_valid(code):
        return None
    return code if len(code) == 2 else langcodes.standardize_tag(code, macro=True).partition("-")[0]


@cache
def _codes_by_name() -> dict[str, str]:
    """Map English names to codes of two letters. The registry lists those first, so little of it is read."""
    from langcodes.registry_parser import parse_registry

    entries = takewhile(lambda entry: len(entry["Subtag"]) == 2, parse_registry())  # type: ignore[no-untyped-call]
    return {
        name.partition(" (")[0].lower().removeprefix("modern "): entry["Subtag"]
        for entry in entries
        if "Deprecated" not in entry
        for name in entry["Description"]
    }
