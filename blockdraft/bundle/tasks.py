"""A bundle as it would be, had it been exported with another task or prefix."""

from msgspec.structs import replace

from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.formats import is_current
from blockdraft.bundle.manifest import Manifest
from blockdraft.bundle.purposes import asked_by, overruled
from blockdraft.errors import Message, OptionError

NO_TASK = "Without --task, each input must hold its own instruction. Tasks: %s."


def for_task(bundle: Bundle, task: str | None, prefix: str | None) -> Bundle:
    """Return the bundle with another task or prefix in view, or refuse one that it cannot serve."""
    manifest = bundle.manifest
    if task is not None and prefix is not None:
        raise OptionError(Message("{task} sets its own prefix. Give {task} or {prefix}, not both."))
    if not is_current(manifest) and (prefix is not None or task not in (None, manifest.origin.task)):
        reason = "This bundle holds one task alone. For {task} and {prefix}, run: {upgrade}"
        raise OptionError(
            Message(reason, upgrade=bundle.upgrade_command), "prefix" if task is None else "task"
        )
    if task not in (None, manifest.origin.task, *manifest.tasks):
        if not manifest.tasks:
            raise OptionError(Message("This model defines no tasks. Leave out {task}, or give a {prefix}."))
        raise OptionError.unknown("task", str(task)[:200], manifest.tasks)
    return Bundle(bundle.folder, task_view(manifest, task, prefix))


def task_view(manifest: Manifest, task: str | None, prefix: str | None) -> Manifest:
    """Return the manifest for a task that `for_task` has accepted. A prefix takes the base task's rules."""
    chosen = manifest.base_task if task is None else manifest.tasks.get(task)
    if chosen is None or (prefix is None and task in (None, manifest.origin.task)):
        return manifest
    languages = manifest.text.languages
    if languages and chosen.target_lang:
        languages = replace(languages, default_target=chosen.target_lang)
    purpose = overruled(chosen.purpose, asked_by(prefix or ""))
    return replace(
        manifest,
        origin=replace(manifest.origin, task=task),
        purpose=manifest.purpose if prefix == manifest.text.prefix else purpose,  # The user may have set it.
        rules=chosen.rules,
        search=chosen.search,
        text=replace(manifest.text, prefix=prefix or chosen.prefix, languages=languages),
        exported_rules=manifest.graph_rules,
    )
