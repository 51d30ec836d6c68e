"""Bringing a bundle to the current format. Its graphs change and it gains tasks; all else is kept."""

import logging
from pathlib import Path

from msgspec.structs import replace

from blockdraft.bundle.contract import FORMAT_VERSION
from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.formats import is_current
from blockdraft.bundle.manifest import Manifest, Tuning
from blockdraft.bundle.purposes import with_purposes
from blockdraft.bundle.staging import Staging, staged
from blockdraft.errors import CheckpointError
from blockdraft.export.attach import carry_over
from blockdraft.export.checks.parity import load_origin
from blockdraft.export.checks.self_check import self_check
from blockdraft.export.graphs.graph import Numerics
from blockdraft.export.graphs.writing import Writers, verifier_writers, write_graphs
from blockdraft.export.readers.checkpoint import Checkpoint
from blockdraft.export.readers.rules import read_search
from blockdraft.export.readers.tasks import read_tasks

logger = logging.getLogger(__name__)


def upgrade_bundle(bundle: str | Path, checkpoint: str | None = None) -> Bundle:
    """Add what a bundle lacks, from the checkpoint that it was exported from or else from `checkpoint`."""
    if is_current((current := Bundle.open(bundle)).manifest):
        logger.info("%s has every feature already, and needs no upgrade", bundle)
        return current
    with staged(current.folder) as staging:
        current = Bundle.open(bundle)  # as it is under the lock
        loaded = load_origin(current, checkpoint)
        manifest = upgraded(current.manifest, loaded, writers_for(current, loaded), staging)
        staging.publish(manifest)
    logger.info("Wrote %s. If it has TensorRT engines, run `blockdraft build` again.", bundle)
    return Bundle(current.folder, manifest)


def writers_for(bundle: Bundle, checkpoint: Checkpoint) -> Writers:
    network = checkpoint.network()
    if bundle.manifest.model.fingerprint != network.fingerprint():
        raise CheckpointError(
            f"The checkpoint's weights are not those that {bundle.folder} was exported from. "
            "Name the right one with --checkpoint, or export again."
        )
    return verifier_writers(network, bundle.manifest.rules)


def upgraded(manifest: Manifest, checkpoint: Checkpoint, writers: Writers, staging: Staging) -> Manifest:
    """Stage every precision again as it was calibrated, unless the bundle has every feature already."""
    if is_current(manifest):
        return manifest
    logger.info("Upgrading to bundle format %d", FORMAT_VERSION)
    graphs = {
        name: write_graphs(staging, writers, Numerics(name, manifest.calibration.tunings.get(name, Tuning())))
        for name in manifest.precisions
    }
    tasks, base_task = read_tasks(checkpoint, manifest.model, manifest.text)
    manifest = replace(
        manifest,
        format_version=FORMAT_VERSION,
        search=read_search(checkpoint.generation_settings()),
        precisions=graphs,
        tasks=tasks,
        base_task=base_task,
    )
    manifest = carry_over(with_purposes(manifest, staging.destination, manifest.purpose), staging)
    return self_check(staging.preview(manifest), checkpoint)
