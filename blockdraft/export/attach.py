"""Giving a bundle a drafter, once it is known to suit the bundle's verifier."""

import logging
from functools import partial
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import GPU_INT8, AttachedDrafter, Calibration, File, Manifest, Setup
from blockdraft.bundle.staging import Staging, staged
from blockdraft.errors import BundleError, CheckpointError
from blockdraft.export.graphs import drafters
from blockdraft.export.graphs.writing import Writers, write_drafter
from blockdraft.export.readers.checkpoint import Checkpoint
from blockdraft.export.readers.fairseq.model import UNKNOWN
from blockdraft.export.readers.fairseq.text import SPECIAL, FairseqText, read_dictionary
from blockdraft.export.spec import Network, weights_of
from blockdraft.export.trained_drafter import TrainedDrafter, VerifierIdentity
from blockdraft.text.loading import load_tokenizer

logger = logging.getLogger(__name__)

NO_DRAFTER = "none"
_PAPER_BLOCK_SIZE = 25


def attach_drafter(bundle: str | Path, drafter: str | Path) -> Bundle:
    """Replace a bundle's drafter with `drafter`, which is anything that `stage_drafter` takes."""
    folder = Bundle.open(bundle).folder
    with staged(folder) as staging:
        current = Bundle.open(folder)  # as it is under the lock
        manifest = with_drafter(current.manifest, stage_drafter(str(drafter), current, staging))
        staging.publish(manifest)
    return Bundle(folder, manifest)


def with_drafter(manifest: Manifest, drafter: AttachedDrafter | None) -> Manifest:
    return replace(manifest, drafter=drafter)


def stage_drafter(name: str, verifier: Bundle, staging: Staging) -> AttachedDrafter | None:
    """Stage a checkpoint, a trained drafter's file or another bundle's drafter, or nothing for `none`."""
    path = Path(name)
    if name == NO_DRAFTER:
        return None
    if Bundle.exists(path):
        donor = Bundle.open(path)
        if donor.manifest.drafter is None or donor.manifest.drafter.trained is None:
            raise CheckpointError(f"The bundle {name} holds no trained drafter. Give a drafter's checkpoint.")
        path = donor.verified(donor.manifest.drafter.trained)
    if path.suffix == ".safetensors":
        return stage_trained(TrainedDrafter.load(path), verifier.manifest, staging)
    logger.info("Loading %s", name)
    return _stage_checkpoint(Checkpoint.load(name), verifier, staging)


def carry_over(manifest: Manifest, staging: Staging) -> Manifest:
    """Add the drafter of the bundle that is being overwritten, if that holds the same model."""
    try:
        old = Bundle.open(staging.destination)
        if (drafter := old.manifest.drafter) is None:
            return manifest
        files = {
            file: old.verified(file) for file in ([drafter.trained] if drafter.trained else drafter.files())
        }
    except BundleError:
        return manifest
    if not VerifierIdentity.of(old.manifest).matches(VerifierIdentity.of(manifest)):
        return manifest
    if not drafter.trained and manifest.precisions.keys() - drafter.precisions.keys():
        logger.warning(
            "Dropping the drafter %s, which lacks a precision. Give it as --drafter.", drafter.name
        )
        return manifest
    logger.info("Keeping the bundle's %s drafter", drafter.kind)
    if not drafter.trained:  # its checkpoint may be gone
        return with_drafter(manifest, drafter)
    staged_again = stage_trained(TrainedDrafter.load(files[drafter.trained]), manifest, staging)
    staged_again = replace(
        staged_again, trained=drafter.trained, held_out_tokens_per_pass=drafter.held_out_tokens_per_pass
    )
    return replace(
        manifest,
        drafter=staged_again,
        calibration=_for_new_graphs(manifest.calibration, drafter, staged_again),
    )


def _for_new_graphs(calibration: Calibration, old: AttachedDrafter, new: AttachedDrafter) -> Calibration:
    """Calibration names a drafter by its graph's checksum, which changes when that is written again."""

    def renamed(setup: Setup) -> Setup:
        before, now = old.precisions.get(setup.precision), new.precisions.get(setup.precision)
        is_ours = before and before.decoder.xxh3 == setup.drafter
        return replace(setup, drafter=now.decoder.xxh3) if now and is_ours else setup

    return calibration.with_setups(renamed)


def drafter_for(precision: str, bundle: Bundle, staging: Staging) -> AttachedDrafter | None:
    """Return the bundle's drafter, with graphs to go with one more precision of the verifier."""
    drafter, manifest = bundle.manifest.drafter, bundle.manifest
    if drafter is None or precision in drafter.precisions:
        return drafter
    if drafter.trained:
        alone = replace(
            manifest, drafter=None, precisions={precision: next(iter(manifest.precisions.values()))}
        )
        graphs = stage_trained(
            TrainedDrafter.load(bundle.verified(drafter.trained)), alone, staging
        ).precisions[precision]
    else:  # its checkpoint may be gone, and its tensors suit a verifier of any precision
        on_gpu = precision in ("fp16", GPU_INT8)
        usable = [
            name
            for name in (("fp16", "fp32") if on_gpu else ("fp32", "int8", "fp16"))
            if name in drafter.precisions
        ]
        if not usable:
            raise CheckpointError(
                f"The drafter {drafter.name} has no graphs that a GPU can run. Export again with fp16."
            )
        graphs = drafter.precisions[usable[0]]
    return replace(drafter, precisions=drafter.precisions | {precision: graphs})


def stage_trained(drafter: TrainedDrafter, manifest: Manifest, staging: Staging) -> AttachedDrafter:
    if not drafter.verifier.matches(verifier := VerifierIdentity.of(manifest)):
        raise CheckpointError(
            f"The drafter was trained for {drafter.verifier}, not for {verifier}. "
            "Train one for this model with `blockdraft train`."
        )
    encoder = partial(drafters.trained_encoder_graph, drafter)
    decoder = partial(drafters.trained_decoder_graph, drafter, manifest.model.source_vocabulary)
    drafter.save(staging.folder / "drafter.safetensors")
    return AttachedDrafter(
        kind=drafter.kind,
        name="trained on the verifier's encoder"
        if drafter.encoder is None
        else "trained with its own encoder",
        parameters=_size(drafter),
        precisions=write_drafter(staging, Writers(encoder, decoder), manifest.precisions, quantise=False),
        block_size=drafter.block_size,
        mask_token=drafter.mask_token,
        trained=staging.adopt("drafter.safetensors"),
        reranker=_stage_reranker(drafter, staging),
    )


def _stage_reranker(drafter: TrainedDrafter, staging: Staging) -> File | None:
    if (head := drafter.reranker) is None:
        return None
    path = staging.folder / "reranker.npz"
    np.savez(path, embedding=drafter.decoder.embedding, up=head.up.weight, down=head.down.weight)
    return staging.adopt(path.name)


def _stage_checkpoint(checkpoint: Checkpoint, verifier: Bundle, staging: Staging) -> AttachedDrafter:
    network, manifest = checkpoint.network(), verifier.manifest
    _require_same_source(checkpoint, network, manifest)
    _require_same_vocabulary(checkpoint, network, verifier)
    describe = partial(
        AttachedDrafter,
        name=checkpoint.origin(staging.destination).name,
        parameters=_size(network),
        max_source_tokens=None if network.encoder.positions is None else len(network.encoder.positions),
    )
    encoder, paper = partial(drafters.checkpoint_encoder_graph, network), checkpoint.fairseq
    if manifest.speech and manifest.speech.encoder_fingerprint == network.encoder_fingerprint():
        logger.info("The drafter has the model's own encoder, which will run once for both")
        encoder = partial(drafters.shared_encoder_graph, network)
        describe = partial(describe, parameters=_size([network.decoder, network.projection]))
    if paper is None or not paper.is_drafter:
        decoder = partial(drafters.sibling_decoder_graph, network)
        return describe(
            kind="sibling",
            precisions=write_drafter(staging, Writers(encoder, decoder), manifest.precisions, quantise=True),
        )
    decoder = partial(drafters.fairseq_decoder_graph, network, paper.copy_weight, UNKNOWN)
    encoder = partial(encoder, copies=paper.copy_weight is not None)
    return describe(
        kind="fairseq",
        precisions=write_drafter(staging, Writers(encoder, decoder), manifest.precisions, quantise=True),
        block_size=int(paper.settings.get("block_size") or _PAPER_BLOCK_SIZE),
        mask_token=UNKNOWN,
    )


def _require_same_source(drafter: Checkpoint, network: Network, verifier: Manifest) -> None:
    def source(mel_bins: int | None, positions: int) -> str:
        return f"speech as {mel_bins} mel bins at {positions:,} positions" if mel_bins else "text"

    config, speech = drafter.model.config, verifier.speech
    ours = source(config.num_mel_bins, config.max_source_positions) if network.convolutions else "text"
    if ours != (theirs := source(speech.mel_bins if speech else None, verifier.model.max_source_tokens)):
        raise CheckpointError(
            f"The drafter {drafter.name} reads {ours}, and {verifier.origin.name} reads {theirs}. "
            "Use one that reads the same, or make one with `blockdraft train`."
        )


def _require_same_vocabulary(drafter: Checkpoint, network: Network, verifier: Bundle) -> None:
    def refusal(ours: str, theirs: str) -> CheckpointError:
        return CheckpointError(
            f"The drafter {drafter.name} has another vocabulary than {verifier.manifest.origin.name}: "
            f"{ours} against {theirs}. Use one with the same, or make one with `blockdraft train`."
        )

    model = verifier.manifest.model
    for size, wanted in (
        (len(network.encoder.embedding), model.source_vocabulary),
        (len(network.projection.weight), model.target_vocabulary),
    ):
        if size != wanted:
            raise refusal(f"{size:,} tokens", f"{wanted:,}")
    tokenizer = load_tokenizer(verifier).variant(pretokenized=True)
    for token, spelling in _spellings(drafter, verifier.manifest).items():
        if spelling != (expected := tokenizer.decode([token])):
            raise refusal(f"token {token} is {spelling!r}", repr(expected))


def _spellings(drafter: Checkpoint, verifier: Manifest) -> dict[int, str]:
    if drafter.fairseq is None:
        spelt = verifier.speech.first_timestamp if verifier.speech else verifier.model.target_vocabulary
        tokens = range(min(len(drafter.tokenizer), spelt))
        return {
            token: drafter.tokenizer.decode([token], skip_special_tokens=True).strip() for token in tokens
        }
    # A fairseq checkpoint does not hold its vocabulary, so only a dictionary beside it can tell.
    path = FairseqText().dictionary("target", Path(drafter.name), drafter.fairseq.settings)
    if path is None or verifier.text.kind != "moses":
        return {}
    return {
        token: symbol.strip() for token, symbol in enumerate(read_dictionary(path)) if token >= len(SPECIAL)
    }


def _size(description: object) -> int:
    return sum({weight.ctypes.data: weight.size for weight in weights_of(description)}.values())
