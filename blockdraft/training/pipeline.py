"""Train a drafter on texts or recordings, and attach it to a bundle."""

import logging
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import msgspec
import torch
import xxhash
from filelock import FileLock, Timeout
from safetensors import SafetensorError

from blockdraft.bundle.folder import Bundle, checksum
from blockdraft.bundle.staging import staged
from blockdraft.checkpoints import cache_folder
from blockdraft.engines.threads import available_threads
from blockdraft.errors import BlockdraftError, Message, OptionError, TrainingError, summarise
from blockdraft.export.checks.parity import load_origin
from blockdraft.export.spec import Stack
from blockdraft.export.trained_drafter import TrainedDrafter, VerifierIdentity
from blockdraft.files.input_file import InputFile
from blockdraft.generator import Generator
from blockdraft.options import SPEECH_OPTIONS, TEXT_OPTIONS, require_unset
from blockdraft.speech.features import POSITION
from blockdraft.text.languages import language_choice
from blockdraft.training.distillation import SpeechDistiller, TextDistiller
from blockdraft.training.initial import continued, new_drafter
from blockdraft.training.options import TrainingOptions
from blockdraft.training.recipe import Recipe
from blockdraft.training.recordings import Recordings
from blockdraft.training.selection import Outcome, attach_if_better
from blockdraft.training.text_files import TextFiles
from blockdraft.training.trainer import Budget, Snapshot, Trainer

logger = logging.getLogger(__name__)

_PREPARATION_SHARE = 0.5  # Distillation takes at most this share of the time.
_CLOSING_SHARE, _CLOSING_SECONDS = 0.1, 20  # The lesser of these is reserved for export and comparison.
_SPEECH_CLOSING_SECONDS = 180  # Speech is compared by transcribing it again.


def train_drafter(
    bundle: str | Path,
    sources: str | Path | InputFile,
    targets: str | Path | InputFile | None = None,
    options: TrainingOptions | None = None,
    *,
    started: float | None = None,
) -> Outcome:
    """Distil, train, and attach the result unless it is worse. The minutes count from `started`, or now."""
    started, options = started or time.monotonic(), options or TrainingOptions()
    opened, device = Bundle.open(bundle), _choose_device(options.device)
    inputs = _survey(
        opened, InputFile.of(sources), None if targets is None else InputFile.of(targets), options
    )
    windows = inputs.held_out if isinstance(inputs, Recordings) else []
    with staged(opened.folder):
        pass  # A bundle that cannot be written is refused before any work.
    kind = options.kind or ("block" if options.own_encoder or device.type == "cuda" else "step")
    options = replace(options, kind=kind, threads=options.threads or available_threads())
    with _work_folder(opened, inputs.digest, options) as folder:
        snapshot = Snapshot(folder / f"{options.design()}-{options.block_size}.safetensors")
        if options.fresh:
            snapshot.state.unlink(missing_ok=True)
        resuming, seconds = snapshot.state.exists(), 60 * options.minutes
        started -= snapshot.seconds_spent()
        start = TrainedDrafter.load(snapshot.weights) if resuming else _starting_point(opened, options)
        with Generator(_without_drafter(opened), backend="cpu", threads=options.threads) as generator:
            logger.info("Preparing %s in %s", sources, folder)
            deadline = started + (0 if resuming else _PREPARATION_SHARE * seconds)
            distiller = (
                SpeechDistiller(generator, inputs, options.decoding(speech=True), folder)
                if isinstance(inputs, Recordings)
                else TextDistiller(generator, inputs, options.decoding(), folder)
            )
            corpus = distiller.prepare(deadline, with_states=not options.own_encoder)
        recipe = Recipe(width=options.width, layers=options.layers)
        if not isinstance(start, TrainedDrafter):
            action = "Training a new"
            start = new_drafter(opened, corpus, kind, options.block_size, start, recipe)
        elif resuming:
            action = "Resuming the interrupted"
        else:
            action, start = "Continuing the attached", continued(start, corpus, options.block_size, recipe)
        logger.info("%s %s drafter on %s", action, kind, _describe(device))
        closing = min(_CLOSING_SHARE * seconds, _SPEECH_CLOSING_SECONDS if windows else _CLOSING_SECONDS)
        deadline = started + seconds - closing
        torch.set_num_threads(options.threads or 1)
        torch.manual_seed(0)
        budget = Budget(started, deadline, options.epochs)
        try:
            weights = _saved(Trainer(start, corpus, recipe, device).run(budget, snapshot), snapshot)
        except torch.OutOfMemoryError as error:
            raise TrainingError(
                f"{_describe(device)} ran out of memory. Free some, or use --device cpu."
            ) from error
        try:
            outcome = attach_if_better(opened.folder, weights, corpus.held_out, windows, options)
        except BlockdraftError as error:
            command = shlex.join(["blockdraft", "attach", str(bundle), str(weights)])
            raise type(error)(f"{error} The trained drafter is saved. Attach it with: {command}") from error
        snapshot.state.unlink(missing_ok=True)
        return outcome


def _survey(
    bundle: Bundle, sources: InputFile, targets: InputFile | None, options: TrainingOptions
) -> TextFiles | Recordings:
    """Refuse options and inputs that do not suit this model, before any work."""
    if not (manifest := bundle.manifest).speech:
        require_unset(options.decoding(), SPEECH_OPTIONS, "speech")
        language_choice(manifest.text.languages, options.decoding())
        return TextFiles.survey(sources, targets)
    require_unset(options.decoding(speech=True), TEXT_OPTIONS, "text")
    if targets is not None:
        reason = "A drafter of speech learns the model's own tokens and timestamps. Leave out {targets}."
        raise OptionError(Message(reason))
    if options.own_encoder:
        reason = (
            "Running a second speech encoder would cost more than drafting saves. Leave out {own_encoder}."
        )
        raise OptionError(Message(reason))
    return Recordings.survey(sources, manifest.model.max_source_tokens * POSITION)


def _saved(drafter: TrainedDrafter, snapshot: Snapshot) -> Path:
    """Name a finished drafter after its content, so that no later run replaces it."""
    drafter.save(unnamed := snapshot.weights.with_suffix(".finished"))
    return unnamed.replace(snapshot.weights.with_stem(f"{snapshot.weights.stem}-{checksum(unnamed)}"))


def _choose_device(name: str) -> torch.device:
    if name not in ("auto", "cpu", "cuda"):
        raise OptionError.unknown("device", name, ("auto", "cpu", "cuda"))
    if name == "cuda" and not torch.cuda.is_available():
        reason = "PyTorch {version} finds no CUDA device. Install its CUDA build, or use {device} cpu."
        raise OptionError(Message(reason, version=torch.__version__))
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def _describe(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"


def _without_drafter(bundle: Bundle) -> Bundle:
    return Bundle(bundle.folder, msgspec.structs.replace(bundle.manifest, drafter=None))


@contextmanager
def _work_folder(bundle: Bundle, digest: str, options: TrainingOptions) -> Iterator[Path]:
    """Lock and yield the folder of this corpus. Its name hashes all that decides the corpus."""
    manifest = bundle.manifest
    key: list[object] = [
        VerifierIdentity.of(manifest),
        manifest.model,
        manifest.rules,
        manifest.text,
        digest,
    ]
    key += [options.source_lang, options.target_lang, options.pretokenized]
    key += [options.language, options.translate, options.prompt] if manifest.speech else []
    name = f"{Path(manifest.origin.name).name}-{xxhash.xxh3_64_hexdigest(msgspec.json.encode(key))}"
    folder = (options.work_dir or cache_folder() / "training") / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock", timeout=0):
            yield folder
    except Timeout as error:
        raise TrainingError(f"Another run is training in {folder}. Wait for it to end.") from error
    except OSError as error:
        raise TrainingError(
            f"Cannot use {folder}: {error.strerror}. Free some space, or choose another --work-dir."
        ) from error
    except SafetensorError as error:
        raise TrainingError(
            f"A file in {folder} is damaged: {summarise(error)}. Delete that folder."
        ) from error


def _starting_point(bundle: Bundle, options: TrainingOptions) -> TrainedDrafter | Stack | None:
    """Return the attached drafter if it has this design, or else a new drafter's own encoder, if any."""
    attached = bundle.manifest.drafter
    if attached and attached.trained and attached.kind == options.kind and not options.fresh:
        drafter = TrainedDrafter.load(bundle.verified(attached.trained))
        design = (len(drafter.decoder.layers), drafter.decoder.width, drafter.encoder is not None)
        if design == (options.layers, options.width, options.own_encoder):
            return drafter
    if not options.own_encoder:
        return None
    checkpoint = load_origin(bundle, options.checkpoint)
    network = checkpoint.network()
    if network.fingerprint() != bundle.manifest.model.fingerprint:
        raise TrainingError(
            f"{checkpoint.name} has other weights than {VerifierIdentity.of(bundle.manifest)}. "
            "Name the bundle's own with --checkpoint."
        )
    return deepcopy(network.encoder)
