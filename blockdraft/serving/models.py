"""The models that a server has, and how a request chooses one."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Literal

import numpy as np

from blockdraft.bundle.folder import Bundle
from blockdraft.checkpoints import find_bundle
from blockdraft.engines.budget import ThreadBudget
from blockdraft.errors import Message, OptionError
from blockdraft.extras import require_extra
from blockdraft.generator import Generator
from blockdraft.serving.errors import ApiError
from blockdraft.serving.settings import Settings
from blockdraft.speech.audio import RATE
from blockdraft.text.detection import detect_language, is_detectable
from blockdraft.text.directions import Directions, with_direction
from blockdraft.text.prompt import with_any_language

Kind = Literal["text", "speech"]  # This is what a model reads.

_ROUTES = {"text": "/v1/completions", "speech": "/v1/audio/transcriptions"}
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
        self.kind: Kind = "speech" if bundle.manifest.speech else "text"
        if self.kind == "speech":
            require_extra("speech")
            self.aliases.add("whisper-1")  # Many clients of OpenAI can ask for no other.
        # A default language becomes a default task, which a request can then replace by either.
        self.options = with_direction(bundle, settings.options) if self.kind == "text" else settings.options
        self.directions = Directions(bundle, self.options)
        default_length = self.options.max_new_tokens or bundle.manifest.rules.max_new_tokens
        self.generator = generator = source.load(bundle, budget)
        try:  # Options that do not suit it are refused now, rather than at every request.
            tasks = generator.tasks if self.kind == "text" else generator.speech
            self._warm_up_options = tasks.checked(with_any_language(bundle.manifest, self.options))
        except BaseException:
            generator.close()
            raise
        room = generator.runtime.capabilities.max_new_tokens
        self.max_tokens = generator.prompter.token_limit = min(max(settings.max_tokens, default_length), room)
        # Recordings take turns at these.
        self.windows = asyncio.Semaphore(generator.speech.width(self.options))

    @property
    def has_failed(self) -> bool:
        return self.generator.runtime.failure is not None

    def warm_up(self) -> None:
        options = replace(self._warm_up_options, max_new_tokens=8, min_new_tokens=None, strict=False)
        if self.kind == "text":
            self.generator.generate(_WARM_UP, options)
        else:
            import_module("av")  # Otherwise the first upload would wait for it.
            self.generator.transcribe(np.zeros(RATE, np.float32), replace(options, raw=True))
        self.generator.runtime.prepare_drafters(options)


class Models:
    """A reload replaces the whole collection, so a request sees one version of each model throughout."""

    def __init__(self, models: Sequence[Model]) -> None:
        self._all = {model.name: model for model in models}
        self.only = models[0] if len(models) == 1 else None

    def __iter__(self) -> Iterator[Model]:
        return iter(self._all.values())

    def named(self, name: str | None, kind: Kind | None = "text") -> Model:
        """Return the model of this kind, or of any, that has the name or is the only one."""
        if not (suitable := self._of_kind(kind)):
            other = next(iter(self)).kind
            cause = f"This server has no model of {kind}, only of {other}"
            raise ApiError(400, f"{cause}. Use {_ROUTES[other]}, or another server.", "model")
        names, is_alone = ", ".join(repr(model.name) for model in suitable), len(suitable) == 1
        if name is None:
            if is_alone:
                return suitable[0]
            raise ApiError(400, f"This server has several models. Give one as `model`: {names}.", "model")
        found = [self._all[name]] if name in self._all else [each for each in self if name in each.aliases]
        if len(found) != 1:
            held = f"the model {names} alone" if is_alone else f"the models {names}"
            held += f" for {kind}" * (len(suitable) < len(self._all))
            remedy = "Ask for that" if is_alone else "Ask for one"
            raise ApiError(404, f"This server has {held}. {remedy}.", "model", "model_not_found")
        if (model := found[0]) not in suitable:
            cause = f"The model {model.name!r} reads {model.kind}, not {kind}"
            raise ApiError(400, f"{cause}. Use {_ROUTES[model.kind]}, or choose from: {names}.", "model")
        return model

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
        if name is not None or target is None or len(self._of_kind("text")) < 2:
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

    def _of_kind(self, kind: Kind | None) -> list[Model]:
        return [model for model in self if kind in (None, model.kind)]
