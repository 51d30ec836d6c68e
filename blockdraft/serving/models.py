"""The models that a server has, and how a request chooses one."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from blockdraft.bundle.folder import Bundle
from blockdraft.checkpoints import find_bundle
from blockdraft.engines.budget import ThreadBudget
from blockdraft.errors import Message, OptionError
from blockdraft.generator import Generator
from blockdraft.serving.errors import ApiError
from blockdraft.serving.settings import Settings
from blockdraft.text.detection import detect_language, is_detectable
from blockdraft.text.directions import Directions, with_direction
from blockdraft.text.prompt import with_any_language

_WARM_UP = ("The ferry leaves at noon.", "Tickets are sold on board, and the café opens soon after.")
_DETECTED_CHARACTERS = 2000


@dataclass(frozen=True)
class ModelSource:
    """Where a model is and how to load it, as for `Generator.load`. By default its name is its folder's."""

    model: str
    backend: str = "auto"
    precision: str | None = None
    threads: int | None = None
    engine_dir: str | None = None
    task: str | None = None
    prefix: str | None = None
    name: str | None = None
    device_index: int = 0

    def bundle(self) -> Bundle:
        return find_bundle(self.model, task=self.task, prefix=self.prefix, precision=self.precision or "fp32")

    def load(self, bundle: Bundle, threads: int | ThreadBudget) -> Generator:
        flags = {name: getattr(self, name) for name in ("backend", "precision", "engine_dir", "device_index")}
        return Generator(bundle, threads=threads, **flags)


def named(sources: Sequence[ModelSource]) -> dict[str, tuple[ModelSource, Bundle]]:
    """Open every bundle before any is loaded, so that a slip is refused quickly."""
    found: dict[str, tuple[ModelSource, Bundle]] = {}
    for source in sources:
        bundle = source.bundle()
        if (name := source.name or bundle.folder.resolve().name) in found:
            raise OptionError(Message("Two models are called {own!r}. Give each a {name}.", own=name))
        found[name] = replace(source, name=name), bundle
    return found


class Model:
    """One loaded version of a model. A reload makes a new one under the same name."""

    def __init__(self, source: ModelSource, bundle: Bundle, budget: ThreadBudget, settings: Settings) -> None:
        self.source, self.name, self.created = source, str(source.name), int(time.time())
        self.aliases = {source.model, str(bundle.folder), bundle.manifest.origin.name}
        # A default language becomes a default task, which a request can then replace by either.
        self.options = with_direction(bundle, settings.options)
        self.directions = Directions(bundle, self.options)
        default_length = self.options.max_new_tokens or bundle.manifest.rules.max_new_tokens
        self.generator = generator = source.load(bundle, budget)
        try:  # Options that do not suit it are refused now, rather than at every request.
            self._warm_up_options = generator.tasks.checked(with_any_language(bundle.manifest, self.options))
        except BaseException:
            generator.close()
            raise
        room = generator.runtime.capabilities.max_new_tokens
        self.max_tokens = generator.prompter.token_limit = min(max(settings.max_tokens, default_length), room)

    @property
    def has_failed(self) -> bool:
        return self.generator.runtime.failure is not None

    def warm_up(self) -> None:
        options = replace(self._warm_up_options, max_new_tokens=8, min_new_tokens=None, strict=False)
        self.generator.generate(_WARM_UP, options)
        self.generator.runtime.prepare_drafters(options)


class Models:
    """A reload replaces the whole collection, so a request sees one version of each model throughout."""

    def __init__(self, models: Sequence[Model]) -> None:
        self._all = {model.name: model for model in models}
        self.only = models[0] if len(models) == 1 else None

    def __iter__(self) -> Iterator[Model]:
        return iter(self._all.values())

    def named(self, name: str | None) -> Model:
        if name is None and self.only:
            return self.only
        names = ", ".join(map(repr, self._all))
        if name is None:
            raise ApiError(400, f"This server has several models. Give one as `model`: {names}.", "model")
        found = [self._all[name]] if name in self._all else [each for each in self if name in each.aliases]
        if len(found) != 1:
            held = (
                f"the model {names} alone. Ask for that" if self.only else f"the models {names}. Ask for one"
            )
            raise ApiError(404, f"This server has {held}.", "model", "model_not_found")
        return found[0]

    def choose(
        self,
        name: str | None,
        source: str | None,
        target: str | None,
        texts: list[str],
        fields: tuple[str, str],
    ) -> tuple[Model, str | None]:
        """Return the model with this name, or else the best for the pair, and the source language.

        `fields` are the protocol's names for the source and target languages.
        """
        if name is not None or target is None or self.only:
            return self.named(name), source
        fits = {model: fit for model in self if (fit := model.directions.fit(source, target))}
        if not fits:
            pair = f"from {source!r} into {target!r}" if source else f"into {target!r}"
            pairs = "; ".join(model.directions.summary for model in self if model.directions.targets)
            remedy = f"Choose from: {pairs}" if pairs else "Name one as `model`"
            raise ApiError(400, f"No model here is known to translate {pair}. {remedy}."[:4000], fields[1])
        sources = {code for fit in fits.values() for code in fit.sources}
        if source is None and len(fits) > 1 and len(sources) > 1:
            several = f"Several models translate into {target!r}"
            if not all(map(is_detectable, sources)):
                cause = f"{several}, from languages that cannot all be detected"
                raise ApiError(400, f"{cause}. Give `{fields[0]}`.", fields[0])
            found = detect_language(" ".join(texts)[:_DETECTED_CHARACTERS])
            if found is None or not any(each.directions.fit(found, target) for each in fits):
                cause = f"{several}, and the text's language is not clear"
                raise ApiError(400, f"{cause}. Give `{fields[0]}`.", fields[0])
            return self.choose(None, found, target, texts, fields)
        return min(fits, key=lambda model: fits[model].rank), source
