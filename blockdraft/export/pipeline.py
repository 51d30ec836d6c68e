"""From a checkpoint to a published bundle."""

import logging
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from msgspec import structs

from blockdraft.bundle.contract import FORMAT_VERSION
from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import OTHER, Calibration, Manifest, Model, Text
from blockdraft.bundle.purposes import parse_purpose, with_purposes
from blockdraft.bundle.staging import Staging, staged
from blockdraft.bundle.tasks import NO_TASK
from blockdraft.engines.memory import source_bytes
from blockdraft.errors import BundleError, CheckpointError, Message, OptionError
from blockdraft.export.attach import carry_over, stage_drafter, with_drafter
from blockdraft.export.checks.self_check import self_check
from blockdraft.export.graphs.graph import Numerics
from blockdraft.export.graphs.writing import parse_precisions, verifier_writers, write_graphs
from blockdraft.export.precision.low_precision import with_low_precisions
from blockdraft.export.readers.checkpoint import Checkpoint
from blockdraft.export.readers.fairseq.text import FairseqText, export_fairseq_text
from blockdraft.export.readers.rules import read_rules, read_search
from blockdraft.export.readers.tasks import read_tasks
from blockdraft.export.readers.text import export_text
from blockdraft.export.readers.whisper import read_speech
from blockdraft.export.spec import Network
from blockdraft.export.trained_drafter import VerifierIdentity

logger = logging.getLogger(__name__)

CANDIDATES = 16  # the highest beta that a bundle allows
_RELATIVE_SOURCE_LIMIT = 512
_BYTE_SOURCE_LIMIT = 1024
_LARGE_GB = 4


def export_bundle(
    checkpoint: str | Path,
    destination: str | Path,
    *,
    task: str | None = None,
    prefix: str | None = None,
    purpose: str | None = None,
    precision: str = "fp32",
    max_source_tokens: int | None = None,
    drafter: str | Path | None = None,
    fairseq_text: FairseqText | None = None,
    base: str | Path | None = None,
    revision: str | None = None,
    overwrite: bool = False,
) -> Bundle:
    """Export a Hub id, a folder or a fairseq file, check the result, and only then publish `destination`.

    `purpose` is `translation`, `translation:en-de`, `summarisation` or `other`, and by default is inferred.
    A LoRA adapter is merged into `base`, or by default into the model that it names. A bundle of
    another model or prefix is replaced only with `overwrite`.
    """
    if task is not None and prefix is not None:
        raise OptionError(Message("{task} sets its own prefix. Give {task} or {prefix}, not both."))
    precisions = parse_precisions(precision)
    given_purpose = None if purpose is None else parse_purpose(purpose)
    with staged(Path(destination)) as staging:
        logger.info("Loading %s", checkpoint)
        loaded = Checkpoint.load(
            str(checkpoint), task=task, revision=revision, base=None if base is None else str(base)
        )
        prefix = _choose_prefix(loaded, prefix)
        if loaded.fairseq and loaded.fairseq.is_drafter:
            raise CheckpointError(f"{checkpoint} is a drafter. Export its verifier, with it as --drafter.")
        network = loaded.network()
        speech = read_speech(loaded.name, loaded.model, loaded.tokenizer, network)
        for name, value in ("prefix", prefix), ("purpose", purpose), ("max_source_tokens", max_source_tokens):
            if speech and value:
                raise OptionError(Message(f"{{{name}}} is for models of text. Leave it out."))
        model = _describe(loaded, network, max_source_tokens)
        identity = VerifierIdentity(str(checkpoint), model.fingerprint, prefix)
        calibration = _earlier_calibration(staging.destination, identity, overwrite=overwrite)
        rules = read_rules(loaded.generation_settings(), model.target_vocabulary, model.decoder_positions)
        search = read_search(loaded.generation_settings())
        if search.advice:
            logger.warning("%s", search.advice)
        text = _write_text(loaded, fairseq_text or FairseqText(), model, prefix, staging)
        if rules.start_token is None and not text.starts_with_language:
            raise CheckpointError(f"{checkpoint} names no decoder_start_token_id. Add it to its config.json.")
        if model.max_source_tokens <= len(text.before) + len(text.after):
            raise OptionError(Message("{max_source_tokens} leaves no room for text. Raise it."))
        writers = verifier_writers(network, rules)
        tasks, base_task = read_tasks(loaded, model, text)
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            origin=loaded.origin(staging.destination),
            model=model,
            purpose=OTHER,
            rules=rules,
            search=search,
            text=text,
            speech=speech,
            precisions={"fp32": write_graphs(staging, writers, Numerics())},  # Only FP32 is checked exactly.
            tasks=tasks,
            base_task=base_task,
            versions={name: version(name) for name in ("blockdraft", "transformers")},
        )
        manifest = with_purposes(manifest, staging.folder, given_purpose)
        if not speech:
            logger.info("The model's purpose is %s. If that is wrong, give --purpose.", manifest.purpose)
        logger.info("Checking the graphs against the checkpoint")
        manifest = self_check(Bundle(staging.folder, manifest), loaded)
        manifest = structs.replace(manifest, calibration=calibration)
        manifest = with_low_precisions(manifest, precisions, writers, staging)
        if "fp32" not in precisions:
            for file in manifest.precisions.pop("fp32").files():
                (staging.folder / file.name).unlink()
        if drafter is None:
            manifest = carry_over(manifest, staging)
        else:
            verifier = Bundle(staging.folder, manifest)
            manifest = with_drafter(manifest, stage_drafter(str(drafter), verifier, staging))
        staging.publish(manifest)
    needed = [
        source_bytes(manifest, model.max_source_tokens, is_fused=fused) / 1e9 for fused in (True, False)
    ]
    logger.log(
        logging.WARNING if max(needed) > _LARGE_GB else logging.INFO,
        "Besides the weights, a source at the limit of %s tokens needs about %s GB of memory on the CPU, "
        "or %s GB with --backend onnxruntime.",
        f"{model.max_source_tokens:,}",
        *(f"{max(size, 0.1):,.1f}" for size in needed),
    )
    logger.info("Wrote %s", destination)
    return Bundle(Path(destination), manifest)


def _choose_prefix(checkpoint: Checkpoint, prefix: str | None) -> str:
    tasks = checkpoint.tasks
    if prefix is None and checkpoint.task is None and any(task.get("prefix") for task in tasks.values()):
        logger.warning(NO_TASK, ", ".join(tasks))
    return prefix or checkpoint.task_settings.get("prefix") or ""


def _describe(checkpoint: Checkpoint, network: Network, max_source_tokens: int | None) -> Model:
    config, decoder = checkpoint.model.config, network.decoder
    return Model(
        family="fairseq" if checkpoint.fairseq else config.model_type,
        parameters=sum(parameter.numel() for parameter in checkpoint.model.parameters()),
        encoder_layers=len(network.encoder.layers),
        decoder_layers=len(decoder.layers),
        decoder_heads=decoder.heads,
        head_size=decoder.head_size,
        source_vocabulary=len(network.encoder.embedding),
        target_vocabulary=len(network.projection.weight),
        max_source_tokens=_source_limit(checkpoint, network, max_source_tokens),
        decoder_positions=None if decoder.positions is None else len(decoder.positions),
        candidates=min(CANDIDATES, len(network.projection.weight)),
        fingerprint=network.fingerprint(),
    )


def _source_limit(checkpoint: Checkpoint, network: Network, wanted: int | None) -> int:
    if wanted is not None and wanted < 1:
        raise OptionError.invalid("max_source_tokens", wanted, "Give a positive number")
    if (table := network.encoder.positions) is not None:
        if wanted is not None and wanted > len(table):
            reason = "This model has {count} positions. Lower {max_source_tokens} to that."
            raise OptionError(Message(reason, count=len(table)))
        return wanted or len(table)
    # Relative positions set no hard limit, so take the length that the model was trained for.
    stated = checkpoint.tokenizer.model_max_length  # astronomical when unset
    trained = stated if stated < 1e6 else getattr(checkpoint.model.config, "n_positions", None)
    is_bytes = type(checkpoint.tokenizer).__name__ == "ByT5Tokenizer"
    return int(wanted or trained or (_BYTE_SOURCE_LIMIT if is_bytes else _RELATIVE_SOURCE_LIMIT))


def _write_text(
    checkpoint: Checkpoint, given: FairseqText, model: Model, prefix: str, staging: Staging
) -> Text:
    if checkpoint.fairseq:
        return export_fairseq_text(
            Path(checkpoint.name), checkpoint.fairseq.settings, given, model, prefix, staging
        )
    if flag := next((name for name, value in vars(given).items() if value), None):
        raise OptionError(Message(f"In `export`, {{{flag}}} is for fairseq checkpoints alone. Leave it out."))
    return export_text(
        checkpoint.tokenizer, prefix, checkpoint.generation_settings(), model.source_vocabulary, staging
    )


def _earlier_calibration(folder: Path, identity: VerifierIdentity, *, overwrite: bool) -> Calibration:
    """Return the calibration of a bundle that is exported again. Another is replaced only if asked."""
    if not Bundle.exists(folder):
        return Calibration()
    held = "a bundle that cannot be read"
    with suppress(BundleError):
        old = Bundle.open(folder).manifest
        if (own := VerifierIdentity.of(old)).matches(identity):
            return old.calibration
        held = f"{own}, not {identity}"
    if not overwrite:
        reason = "{folder} holds {held}. Export to another folder, or give {overwrite}."
        raise OptionError(Message(reason, folder=folder, held=held))
    return Calibration()
