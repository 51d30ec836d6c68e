"""Which languages a bundle translates between, and the fields that ask it for a pair."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import NO_LANGUAGE, Manifest, Purpose
from blockdraft.bundle.tasks import for_task, task_view
from blockdraft.errors import Message, OptionError
from blockdraft.options import Options
from blockdraft.text.language_codes import Tag, closest

_UNCHECKED = "This bundle does not record its target language, so `{field}` was not checked."
_ASSUMED = "The source was taken to be in {code}, since no language is detected. Give `{field}`."


@dataclass(frozen=True)
class _Direction:
    """A way to translate any of `sources` to any of `targets`. A list is empty if they are not known."""

    sources: list[str]
    targets: list[str]
    task: str | None = None
    coded: list[str] = field(default_factory=list)  # the fields in which the model is told a code


class Chosen(NamedTuple):
    fields: dict[str, str]  # the request's fields that choose the direction
    source: str | None  # It is given or assumed, and never detected.
    warnings: list[str]


class Fit(NamedTuple):
    """How well a model suits a pair. The lowest rank wins: its own task first, and then the fewest pairs."""

    rank: tuple[bool, bool, int]
    sources: list[str]


class Directions:
    """The direction of the task in view comes first, then those of the checkpoint's other tasks."""

    def __init__(self, bundle: Bundle, defaults: Options) -> None:
        manifest = task_view(bundle.manifest, defaults.task, defaults.prefix)
        tasks = [
            _Direction(*_pair(task.purpose), name)
            for name, task in manifest.tasks.items()
            if task.purpose.target_language
        ]
        self._all = [*_own_direction(manifest, defaults, has_tasks=bool(tasks)), *tasks]
        languages = manifest.text.languages
        self._default_source = defaults.source_lang or (languages.default_source if languages else None)
        self.sources = sorted({code for direction in self._all for code in direction.sources})
        self.targets = sorted({code for direction in self._all for code in direction.targets})

    @property
    def summary(self) -> str:
        return f"{', '.join(self.sources) or 'any'} to {', '.join(self.targets)}"

    def fit(self, source: str | None, target: str) -> Fit | None:
        """Return None unless the model is known to write the target language, and may read the source."""
        for each in self._all:
            if closest(target, each.targets) and (
                not (source and each.sources) or closest(source, each.sources)
            ):
                rank = each.task is not None, not each.sources, len(each.targets)
                return Fit(rank, [Tag.of(code).language for code in each.sources])
        return None

    def choose(self, source: str | None, target: str, names: tuple[str, str]) -> Chosen:
        """Return the fields that ask for this pair. `names` are the protocol's names for its two sides."""
        if not self._all:
            remedy = "Use one that does, or correct this one's purpose with `export --purpose`"
            raise OptionError(
                f"This model does not translate, so it has no `{names[1]}`. {remedy}.", names[1]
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


def with_direction(bundle: Bundle, options: Options) -> Options:
    """For a model with no codes for languages, let the target language choose the task."""
    manifest, target = for_task(bundle, options.task, options.prefix).manifest, options.target_lang
    if manifest.text.languages or target == NO_LANGUAGE or not (target or options.source_lang):
        return options
    if target is None and options.split_sentences:  # Any model's source language chooses rules for sentences.
        return options
    directions, target = Directions(bundle, options), target or manifest.purpose.target_language
    if manifest.purpose.kind != "translation" and not (target and directions.targets):
        reason = Message("This model has no language codes. Leave out {source_lang} and {target_lang}.")
        raise OptionError(reason, "source_lang" if options.source_lang else "target_lang")
    if target is None:
        return options
    source = options.source_lang
    chosen = directions.choose(source, target, ("source_lang", "target_lang"))
    is_needed = chosen.source not in directions.sources and (options.split_sentences or not options.raw)
    options = replace(options, source_lang=source if is_needed else None, target_lang=None)
    return replace(options, task=chosen.fields["task"], prefix=None) if "task" in chosen.fields else options


def _own_direction(manifest: Manifest, defaults: Options, *, has_tasks: bool) -> Iterator[_Direction]:
    """Yield the direction of the task in view, unless that task is known to do something else."""
    if manifest.purpose.kind == "summarisation":
        return
    sources, targets = _pair(manifest.purpose)
    if languages := manifest.text.languages:
        codes = list(languages.tokens)
        targets = [] if defaults.target_lang == NO_LANGUAGE else codes  # It may be tuned to need no code.
        if languages.default_source is None:
            yield _Direction(sources, targets, coded=["target_lang"])
        else:
            yield _Direction(codes, targets, coded=["source_lang", "target_lang"])
    elif manifest.purpose.kind == "translation" or not (manifest.text.prefix or has_tasks):
        yield _Direction(sources, targets)


def _pair(purpose: Purpose) -> tuple[list[str], list[str]]:
    source, target = purpose.source_language, purpose.target_language
    return [Tag.of(source).language] if source else [], [Tag.of(target).language] if target else []


def _unsupported(name: str, code: str | None, choices: list[str]) -> OptionError:
    return OptionError(f"This model has no `{name}` {code!r}. Choose from: {', '.join(choices)}.", name)
