"""Which languages a bundle translates between, and the fields that ask it for a pair."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import NO_LANGUAGE, WordTables
from blockdraft.options import Options
from blockdraft.serving.errors import ApiError
from blockdraft.serving.language_codes import Tag, closest, code_for

_TASK = re.compile(r"translation_([a-z]{2,3})_to_([a-z]{2,3})")
_INSTRUCTION = re.compile(r"\s*translate (?:from )?(\w+) (?:in)?to (\w+)", re.IGNORECASE)
_OPUS_NAME = re.compile(r"opus-mt-(?:tc-big-|tc-base-)?(?!tc-)(\w+)-(\w+)")
_SUMMARISERS = ("bart", "pegasus")
_UNCHECKED = "This bundle does not record its target language, so `{field}` was not checked."
_ASSUMED = "The source was taken to be in {code}, since no language is detected. Give `{field}`."


@dataclass(frozen=True)
class _Direction:
    """From any of `sources` to any of `targets`. An empty list stands for languages that are not known."""

    sources: list[str]
    targets: list[str]
    task: str | None = None
    coded: list[str] = field(default_factory=list)  # the fields in which the model is told a code


class Chosen(NamedTuple):
    fields: dict[str, str]  # of a request
    source: str | None  # given, or else assumed; nothing is detected
    warnings: list[str]


class Directions:
    """The server's own direction comes first, then those of the checkpoint's other tasks."""

    def __init__(self, bundle: Bundle, defaults: Options) -> None:
        manifest = bundle.manifest
        own = manifest.tasks[defaults.task].prefix if defaults.task else manifest.text.prefix
        self.prefix = own if defaults.prefix is None else defaults.prefix
        tasks = [
            _Direction([pair[1]], [pair[2]], name)
            for name in manifest.tasks
            if (pair := _TASK.fullmatch(name))
        ]
        self._all = [*_own_direction(bundle, self.prefix, defaults, has_tasks=bool(tasks)), *tasks]
        languages = manifest.text.languages
        self._default_source = defaults.source_lang or (languages.default_source if languages else None)
        self.sources = sorted({code for direction in self._all for code in direction.sources})
        self.targets = sorted({code for direction in self._all for code in direction.targets})

    def choose(self, source: str | None, target: str, names: tuple[str, str]) -> Chosen:
        """`names` are the protocol's for the two."""
        if not self._all:
            raise ApiError(
                400, f"This model does not translate, so it has no `{names[1]}`. Serve one that does."
            )
        into = [each for each in self._all if not each.targets or closest(target, each.targets)]
        if not into:
            raise _unsupported(names[1], target, self.targets)
        for direction in into:
            if not (source and direction.sources) or closest(source, direction.sources):
                return self._chosen(direction, source, target, names)
        raise _unsupported(names[0], source, sorted({code for each in into for code in each.sources}))

    def _chosen(
        self, direction: _Direction, source: str | None, target: str, names: tuple[str, str]
    ) -> Chosen:
        warnings = [] if direction.targets else [_UNCHECKED.format(field=names[1])]
        if source:
            source = closest(source, direction.sources) or source
        elif len(direction.sources) == 1:
            [source] = direction.sources
        elif source := self._default_source:
            warnings.append(_ASSUMED.format(code=source, field=names[0]))
        codes = {"source_lang": source, "target_lang": closest(target, direction.targets)}
        fields = {key: codes[key] for key in direction.coded} | {"task": direction.task}
        return Chosen({key: value for key, value in fields.items() if value}, source, warnings)


def _own_direction(
    bundle: Bundle, prefix: str, defaults: Options, *, has_tasks: bool
) -> Iterator[_Direction]:
    """Nothing, if the model is known to do something else."""
    manifest = bundle.manifest
    sources, targets = (_one_language(code) for code in _stated_pair(bundle, prefix))
    may_translate = not (prefix or has_tasks or manifest.model.family in _SUMMARISERS)
    if languages := manifest.text.languages:
        codes = list(languages.tokens)
        targets = [] if defaults.target_lang == NO_LANGUAGE else codes  # tuned to write one, unprompted
        if languages.default_source is None:
            yield _Direction(sources, targets, coded=["target_lang"])
        else:
            yield _Direction(codes, targets, coded=["source_lang", "target_lang"])
    elif "translat" in prefix.lower() or may_translate:
        yield _Direction(sources, targets)


def _stated_pair(bundle: Bundle, prefix: str) -> tuple[str | None, str | None]:
    manifest = bundle.manifest
    if named := _INSTRUCTION.match(prefix):
        return code_for(named[1]), code_for(named[2])
    if manifest.text.kind == "moses":
        vocabulary = bundle.verified(manifest.text.files["vocabulary"]).read_bytes()
        tables = msgspec.json.decode(vocabulary, type=WordTables)
        pair = tables.source_language, tables.target_language
        return pair if len(set(pair)) == 2 else (None, None)  # both are `en` if the checkpoint names none
    origin = manifest.origin
    named = _OPUS_NAME.search(origin.name)
    return origin.source_language or (named and named[1]), origin.target_language or (named and named[2])


def _one_language(code: str | None) -> list[str]:
    """Marian's names for groups, such as `mul` and `ROMANCE`, have no code of two letters."""
    language = Tag.of(code).language if code and code.isalpha() else ""
    return [language] if len(language) == 2 else []


def _unsupported(name: str, code: str | None, choices: list[str]) -> ApiError:
    return ApiError(400, f"This model has no `{name}` {code!r}. Choose from: {', '.join(choices)}.", name)
