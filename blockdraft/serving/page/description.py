"""What the page is told about the model: its tasks, languages and limits, and the server's defaults."""

from typing import Any

from blockdraft.bundle.formats import has_full_verifier, is_current
from blockdraft.bundle.manifest import NO_LANGUAGE, Manifest, bare_code
from blockdraft.bundle.tasks import task_view
from blockdraft.options import Options
from blockdraft.serving.models import Model
from blockdraft.serving.page.examples import ARTICLE, SENTENCES
from blockdraft.text.sentences import iso_639_1

_SHOWN_DEFAULTS = ("num_beams", "raw", "split_sentences", "protect", "truncate")
_SPEECH_TASKS = ("transcription", "speech_translation")


def describe(model: Model) -> dict[str, Any]:
    generator, defaults = model.generator, model.options
    manifest = generator.bundle.manifest
    languages = _languages(task_view(manifest, defaults.task, defaults.prefix), defaults)
    positions = manifest.model.decoder_positions or model.max_tokens
    tasks = [
        _introduction(view, languages["source"] if languages else None)
        | {
            "fields": fields,
            "prefix": view.text.prefix,
            "max_tokens": min(defaults.max_new_tokens or view.rules.max_new_tokens, positions),
            "num_beams": view.search.num_beams,
        }
        for fields, view in _tasks(manifest, defaults)
    ]
    spoken = None
    if speech := manifest.speech:
        codes = {code: iso_639_1(code) for code in speech.languages}
        spoken = {"codes": codes, "default": generator.speech.checked(defaults).language}
        tasks = [tasks[0] | {"kind": kind, "example": None} for kind in _SPEECH_TASKS[: 2 if codes else 1]]
    return {
        "name": model.name,
        "checkpoint": manifest.origin.name,
        "parameters": manifest.model.parameters,
        "precision": generator.precision,
        "has_trained_drafter": manifest.drafter is not None,
        "has_beams": has_full_verifier(manifest),
        "max_source_tokens": generator.runtime.capabilities.max_source_tokens,
        "max_tokens": min(model.max_tokens, positions),
        "languages": languages,
        "speech": spoken,
        "tasks": tasks,
        "defaults": {name: getattr(defaults, name) for name in _SHOWN_DEFAULTS}
        | {"drafter": defaults.drafter if isinstance(defaults.drafter, str) else None},
    }


def _tasks(manifest: Manifest, defaults: Options) -> list[tuple[dict[str, str], Manifest]]:
    """Return a view for each prefix, with the fields that choose it. The server's default comes first."""
    choices = [(_default_task(manifest, defaults), task_view(manifest, defaults.task, defaults.prefix))]
    choices += [({"task": name}, task_view(manifest, name, None)) for name in manifest.tasks]
    choices.append(({"prefix": ""}, task_view(manifest, None, "")))
    distinct: dict[str, tuple[dict[str, str], Manifest]] = {}
    for fields, view in choices:
        distinct.setdefault(view.text.prefix, (fields, view))
    return list(distinct.values())


def _default_task(manifest: Manifest, defaults: Options) -> dict[str, str]:
    """Return fields that name the server's default task, so that they mean the same to any other server."""
    if defaults.prefix is not None:
        return {"prefix": defaults.prefix}
    if task := defaults.task or manifest.origin.task:
        return {"task": task}
    return {"prefix": manifest.text.prefix} if is_current(manifest) else {}  # An older bundle has one task.


def _introduction(manifest: Manifest, source_code: str | None) -> dict[str, str | None]:
    """Return what the page says that the task in view does, and a text to try it on."""
    source, target = manifest.purpose.source_language, manifest.purpose.target_language
    if manifest.purpose.kind == "translation":
        example = SENTENCES.get(iso_639_1(source_code or source or "en"))
        return {"kind": "translation", "source": source, "target": target, "example": example}
    if manifest.purpose.kind == "summarisation":
        return {"kind": "summary", "example": ARTICLE}
    if not manifest.text.prefix and any(task.prefix for task in manifest.tasks.values()):
        return {"kind": "instruction", "example": f"translate English to German: {SENTENCES['en']}"}
    return {"kind": "other", "example": SENTENCES["en"]}


def _languages(manifest: Manifest, defaults: Options) -> dict[str, Any] | None:
    """Return the model's codes with their ISO 639-1 codes, and the pair to start with, if it has codes."""
    if (languages := manifest.text.languages) is None:
        return None
    codes = {code: iso_639_1(code) for code in languages.tokens}
    source = languages.default_source and bare_code(defaults.source_lang or languages.default_source)
    # With any target chosen, the example runs at once.
    likely = min(codes, key=lambda code: (code == source, codes[code] != "en", codes[code] != "de"))
    target = bare_code(defaults.target_lang or languages.default_target or likely)
    return {"codes": codes, "source": source, "target": None if target == NO_LANGUAGE else target}
