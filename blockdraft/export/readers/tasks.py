"""All of a checkpoint's tasks, so that one bundle serves them."""

import logging
from dataclasses import replace

from blockdraft.bundle.manifest import OTHER, Model, Task, Text
from blockdraft.errors import CheckpointError
from blockdraft.export.readers.checkpoint import Checkpoint
from blockdraft.export.readers.rules import read_rules, read_search

logger = logging.getLogger(__name__)


def read_tasks(checkpoint: Checkpoint, model: Model, text: Text) -> tuple[dict[str, Task], Task]:
    """Return the named tasks that can be honoured, and the base task. `with_purposes` completes them."""
    tasks: dict[str, Task] = {}
    for name in checkpoint.tasks:
        try:
            tasks[name] = _read_task(replace(checkpoint, task=name), model, text)
        except CheckpointError as error:
            logger.warning("Leaving out the task %s. %s", name, error)
    return tasks, _read_task(replace(checkpoint, task=None), model, text)


def _read_task(checkpoint: Checkpoint, model: Model, text: Text) -> Task:
    settings, languages = checkpoint.generation_settings(), text.languages
    rules = read_rules(settings, model.target_vocabulary, model.decoder_positions)
    forced = getattr(rules, languages.target_slot, None) if languages else None
    codes = {token: code for code, token in languages.tokens.items()} if languages else {}
    return Task(
        prefix=checkpoint.task_settings.get("prefix") or "",
        purpose=OTHER,
        rules=rules,
        search=read_search(settings),
        target_lang=None if forced is None else codes.get(forced),
    )
