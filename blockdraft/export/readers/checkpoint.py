"""Finding a checkpoint and loading it with `transformers`, which is also the reference for parity."""

import json
import os
import sys
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError
from transformers.utils import logging as transformers_logging
from transformers.utils.hub import cached_file

from blockdraft.bundle.manifest import Origin
from blockdraft.engines.rows import Source
from blockdraft.errors import BlockdraftError, CheckpointError, summarise
from blockdraft.export.readers import READERS, whisper
from blockdraft.export.readers.adapter import ADAPTER_CONFIG, base_of, merged
from blockdraft.export.readers.fairseq.model import COPY_WEIGHT, as_transformers, is_drafter
from blockdraft.export.readers.fairseq.pickles import read_pickle
from blockdraft.export.readers.modules import array
from blockdraft.export.spec import Network, Weight

_MAX_QUOTED = 1000  # A library's message is cut to this length. Its advice often follows its first line.


@dataclass(frozen=True)
class Fairseq:
    """What a fairseq checkpoint holds besides its model."""

    settings: dict[str, Any]
    is_drafter: bool
    copy_weight: Weight | None  # A drafter's masks attend to the source's embeddings with this.


@dataclass(frozen=True)
class Checkpoint:
    name: str
    revision: str | None  # None for a folder or a file
    model: Any
    tokenizer: Any  # None for fairseq, whose text `transformers` does not handle
    task: str | None
    fairseq: Fairseq | None = None
    base: str | None = None  # the base that the user named for an adapter

    def __post_init__(self) -> None:
        _require_task(self.name, self.tasks, self.task)

    @classmethod
    def load(
        cls, name: str, *, task: str | None = None, revision: str | None = None, base: str | None = None
    ) -> "Checkpoint":
        transformers_logging.set_verbosity_error()
        if not sys.stderr.isatty():
            transformers_logging.disable_progress_bar()
        if revision and Path(name).exists():
            raise CheckpointError(f"{name} is on this machine, so it has no revisions. Leave out --revision.")
        if Path(name).is_file() or (name.endswith(".pt") and not Path(name).exists()):
            return cls._load_fairseq(Path(name), task)
        path = _find_config(name, revision, (ADAPTER_CONFIG, "config.json"))
        revision = None if Path(name).is_dir() else path.parent.name  # the Hub's commit
        if path.name == ADAPTER_CONFIG:
            model, tokenizer = _load_adapter(name, revision, path, base, task)
        elif base is not None:
            raise CheckpointError(f"{name} is a whole model, not an adapter. Leave out --base.")
        else:
            model = _load_model(name, revision, path, task)
            tokenizer = _load_tokenizer(name, revision, model.config)
        return cls(name, revision, model.eval().requires_grad_(False), tokenizer, task, base=base)

    @classmethod
    def _load_fairseq(cls, path: Path, task: str | None) -> "Checkpoint":
        if not path.exists():
            raise CheckpointError(f"There is no file {path}. Check the spelling.")
        weights, settings = read_pickle(path)
        model = as_transformers(path, weights, settings)
        copy = weights.get(COPY_WEIGHT) if settings.get("src_embedding_copy") else None
        fairseq = Fairseq(settings, is_drafter(settings), None if copy is None else array(copy.float()))
        return cls(str(path), None, model, None, task, fairseq)

    @property
    def tasks(self) -> dict[str, dict[str, Any]]:
        return getattr(self.model.config, "task_specific_params", None) or {}

    @property
    def task_settings(self) -> dict[str, Any]:
        return {} if self.task is None else self.tasks[self.task]

    def network(self) -> Network:
        return READERS[self.model.config.model_type](self.model)

    def generation_settings(self) -> dict[str, Any]:
        """Return the checkpoint's settings for `transformers`' `generate`, with the task's over them."""
        settings = self.model.generation_config.to_dict() | self.task_settings
        settings = {key: value for key, value in settings.items() if value is not None and key != "prefix"}
        return whisper.as_plain_settings(settings) if self.model.config.model_type == "whisper" else settings

    def encoder_inputs(self, source: Source) -> dict[str, torch.Tensor]:
        """Return a source as `transformers` takes it. Its features have a frame in each column."""
        if source.features is None:
            return {"input_ids": torch.tensor([source.ids])}
        return {"input_features": torch.tensor(source.features).reshape(1, 2 * source.length, -1).mT}

    def logits(self, source: Source, decoder_ids: list[int]) -> Any:
        """Return those that follow each of `decoder_ids`, with teacher forcing: [tokens, vocabulary]."""
        inputs = self.encoder_inputs(source) | {"decoder_input_ids": torch.tensor([decoder_ids])}
        return self.model(**inputs, use_cache=False).logits[0]

    def origin(self, bundle_folder: Path) -> Origin:
        # Only Marian's tokenizer has these.
        source, target = (getattr(self.tokenizer, key, None) for key in ("source_lang", "target_lang"))
        base = _relative(self.base, bundle_folder) if self.base and Path(self.base).is_dir() else self.base
        if self.revision is not None:
            name, folder = self.name, None
        else:
            name, folder = Path(self.name).resolve().name, _relative(self.name, bundle_folder)
        return Origin(name, self.revision, folder, self.task, source, target, base)


def _relative(path: str, bundle_folder: Path) -> str:
    return Path(os.path.relpath(Path(path).resolve(), bundle_folder)).as_posix()


def _find_config(name: str, revision: str | None, files: tuple[str, ...]) -> Path:
    """Return the first of `files` that the model has."""
    if found := next(filter(None, (_find_file(name, revision, file) for file in files)), None):
        return found
    if Path(name).is_dir():
        raise CheckpointError(f"{name} has no config.json. Give a folder written by `save_pretrained`.")
    wanted = f"{name} at the revision {revision!r}" if revision else name
    raise CheckpointError(
        f"Cannot find the model {wanted}: it is not a folder, and the Hugging Face Hub did not supply it. "
        "Check the spelling and the network; for a private model, set HF_TOKEN."
    )


def _find_file(name: str, revision: str | None, file: str) -> Path | None:
    try:
        path = cached_file(name, file, revision=revision)
    except (OSError, ValueError) as error:
        if isinstance(error.__cause__, RevisionNotFoundError):
            raise CheckpointError(
                f"{name} has no revision {revision!r}. Give a branch, a tag or a commit from its page."
            ) from error
        if isinstance(error.__cause__, GatedRepoError):
            raise CheckpointError(
                f"{name} is gated. Accept its terms on the Hugging Face Hub, and set HF_TOKEN."
            ) from error
        return None
    return Path(path) if path else None


def _load_model(name: str, revision: str | None, config_path: Path, task: str | None) -> Any:
    with _reading(name, "config.json"):
        config = json.loads(config_path.read_bytes())
        _require_supported(name, config)
        _require_task(name, config.get("task_specific_params") or {}, task)  # before the weights download
    if (generation := config_path.with_name("generation_config.json")).is_file():
        with _reading(name, generation.name):
            json.loads(generation.read_bytes())  # `transformers` would drop a broken one, and its rules
    with _reading(name, "weights"):
        is_speech = config["model_type"] == "whisper"
        loader = transformers.AutoModelForSpeechSeq2Seq if is_speech else transformers.AutoModelForSeq2SeqLM
        model, report = loader.from_pretrained(
            name,
            dtype=torch.float32,
            output_loading_info=True,
            revision=revision,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,  # Its own error points to a report that it does not show.
        )
    if mismatched := sorted(report["mismatched_keys"]):
        key, found, wanted = mismatched[0]
        raise CheckpointError(
            f"In {name}, the weight {key} has the shape {list(found)}, and config.json implies "
            f"{list(wanted)}. Use the config.json that was saved with these weights."
        )
    if missing := sorted(report["missing_keys"]):  # these would be random
        raise CheckpointError(
            f"{name} lacks {len(missing)} of the model's weights, such as {missing[0]}. "
            "Use a complete checkpoint of a sequence-to-sequence model."
        )
    return model


def _load_tokenizer(name: str, revision: str | None, config: Any) -> Any:
    remedy = "Save the one that it was trained with there, with `tokenizer.save_pretrained`"
    # Marian's tokenizer recommends a package that it does not use for encoding.
    with _reading(name, "tokenizer"), warnings.catch_warnings(action="ignore"):
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, revision=revision, trust_remote_code=False, config=config
            )
        except (TypeError, AssertionError) as error:  # A tokenizer is given None for a missing file.
            kind: Any = transformers.TOKENIZER_MAPPING[type(config)]
            files = kind.vocab_files_names.values()
            if missing := [file for file in files if not _find_file(name, revision, file)]:
                cause = f"{name} has no tokenizer, or only a part of one: it lacks {missing[0]}"
                raise CheckpointError(f"{cause}. {remedy}.") from error
            raise
    # Without its files, `transformers` makes up a tokenizer that holds little but special tokens.
    if len(set(tokenizer.get_vocab()) - set(tokenizer.all_special_tokens)) < 2:
        raise CheckpointError(f"{name} has no tokenizer. {remedy}.")
    return tokenizer


def _load_adapter(
    name: str, revision: str | None, config_path: Path, base: str | None, task: str | None
) -> tuple[Any, Any]:
    """A tokenizer or a generation config that was saved with the adapter replaces its base's."""
    with _reading(name, ADAPTER_CONFIG):
        config = json.loads(config_path.read_bytes())
        base, base_revision = (base, None) if base else (base_of(name, config), config.get("revision"))
    if (base_config := _find_file(base, base_revision, "config.json")) is None:
        raise CheckpointError(
            f"Cannot find {base}, the base of the adapter {name}. "
            "Give its folder or Hub id to `export` with --base."
        )
    model = _load_model(base, base_revision, base_config, task)
    with _reading(name, "adapter", f"If {base} is not its base, give that to `export` with --base"):
        model = merged(model, name, revision)
    if _find_file(name, revision, "generation_config.json"):
        with _reading(name, "generation_config.json"):
            model.generation_config = transformers.GenerationConfig.from_pretrained(
                name, revision=revision or "main"
            )
    if _find_file(name, revision, "tokenizer_config.json"):
        return model, _load_tokenizer(name, revision, model.config)
    return model, _load_tokenizer(base, base_revision, model.config)


def _require_supported(name: str, config: dict[str, Any]) -> None:
    if (family := config.get("model_type")) not in READERS:
        raise CheckpointError(
            f"{name} is of the family {family!r}, which is not supported. "
            f"Use one of: {', '.join(READERS)} (Flan-T5, ByT5 and MADLAD are t5, NLLB is m2m_100)."
        )
    classes = config.get("architectures") or []
    if any(
        entry.endswith(("Classification", "QuestionAnswering", "CausalLM", "EncoderModel"))
        for entry in classes
    ):
        raise CheckpointError(f"{name} is a {classes[0]}. Use a sequence-to-sequence checkpoint.")
    if config.get("quantization_config"):
        raise CheckpointError(f"{name} is quantised. Export the unquantised checkpoint.")


def _require_task(name: str, tasks: dict[str, dict[str, Any]], task: str | None) -> None:
    if task is not None and task not in tasks:
        remedy = f"Choose from: {', '.join(tasks)}" if tasks else "It defines none; use --prefix instead"
        raise CheckpointError(f"{name} has no task {task!r}. {remedy}.")


@contextmanager
def _reading(name: str, part: str, remedy: str = "Download or save the checkpoint again") -> Iterator[None]:
    try:
        yield
    except BlockdraftError:
        raise
    except Exception as error:  # the libraries report bad files with every kind of exception
        cause = textwrap.shorten(str(error), _MAX_QUOTED).rstrip(". ") or summarise(error)
        raise CheckpointError(f"Cannot read the {part} of {name}: {cause}. {remedy}.") from error
