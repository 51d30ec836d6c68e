"""The gate before a bundle is published: it must score and decode as its checkpoint does."""

from dataclasses import replace

import numpy as np
import transformers
from msgspec import structs

from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import Calibration, Manifest
from blockdraft.engines.rows import Source
from blockdraft.errors import CheckpointError
from blockdraft.export.checks.parity import SAMPLES, compare, sample_options
from blockdraft.export.checks.probes import record_probes
from blockdraft.export.readers.checkpoint import Checkpoint
from blockdraft.generator import Generator
from blockdraft.options import Options
from blockdraft.runtime.scoring import Scorer

_OUTPUT_TOKENS = 12
_TOLERANCE = 1e-3  # relative to the largest logit; rounding is a hundred times smaller
_FEATURE_TOLERANCE = 0.01


def self_check(bundle: Bundle, checkpoint: Checkpoint) -> Manifest:
    """Check the staged bundle against its checkpoint, and return its manifest with probes."""
    precision = bundle.manifest.highest_precision
    # Costs that were measured on another setup would give a warning at each load.
    uncalibrated = Bundle(bundle.folder, structs.replace(bundle.manifest, calibration=Calibration()))
    if precision == "fp32":  # only FP32 can be checked exactly; the ONNX graphs are also the GPU's
        with Generator(uncalibrated, backend="onnxruntime", precision=precision) as generator:
            _require_logits(generator, checkpoint)
    with Generator(uncalibrated, backend="cpu", precision=precision) as generator:
        if precision == "fp32":
            _require_logits(generator, checkpoint)
            (_require_features if bundle.manifest.speech else _require_parity)(generator, checkpoint)
        return structs.replace(bundle.manifest, probes=record_probes(generator, checkpoint))


def _require_parity(generator: Generator, checkpoint: Checkpoint) -> None:
    options = sample_options(generator.bundle.manifest, Options(max_new_tokens=_OUTPUT_TOKENS))
    settings = {
        "plain": replace(options, drafter="none", batch_size=1),
        "drafted": replace(options, drafter="copy", block_size=4),
    }
    for finding in compare(generator, checkpoint, list(SAMPLES), settings):
        if not finding.is_tie:
            raise _refusal(checkpoint, f"on a sample ({finding.setting}), {finding.message}")


def _require_features(generator: Generator, checkpoint: Checkpoint) -> None:
    """A checkpoint that was saved without its feature extractor is taken to have Whisper's own."""
    whisper = generator.speech.whisper
    try:
        extractor = transformers.AutoFeatureExtractor.from_pretrained(
            checkpoint.name, revision=checkpoint.revision or "main"
        )
    except OSError:
        return
    chirp = np.sin(np.arange(whisper.window // 2) ** 2 / whisper.window).astype(np.float32)
    theirs = extractor(chirp, sampling_rate=extractor.sampling_rate, return_tensors="pt").input_features
    ours = checkpoint.encoder_inputs(whisper.source(chirp, raw=True))["input_features"]
    if ours.shape != theirs.shape or not (ours - theirs).abs().max() < _FEATURE_TOLERANCE:
        raise _refusal(checkpoint, "its preprocessor_config.json asks for other features than Whisper's")


def _require_logits(generator: Generator, checkpoint: Checkpoint) -> None:
    """Greedy tokens can agree by luck, so the scores of one forced block are compared."""
    manifest = generator.bundle.manifest
    ids = (
        [0]
        if manifest.speech
        else generator.prompter.build(SAMPLES[0], sample_options(manifest, Options())).source_ids
    )
    source, model = Source.of_probe(ids, manifest), manifest.model
    tokens = [model.target_vocabulary * step // 9 for step in range(2, 8)][: model.decoder_positions]
    scores = Scorer(generator).score(source, tokens).best_scores
    expected = checkpoint.logits(source, tokens).topk(scores.shape[-1]).values.numpy()
    if not (error := np.abs(scores - expected).max() / np.abs(expected).max()) <= _TOLERANCE:  # NaN fails too
        raise _refusal(checkpoint, f"its logits are off by {error:.1e} of their size")


def _refusal(checkpoint: Checkpoint, cause: str) -> CheckpointError:
    return CheckpointError(
        f"The export of {checkpoint.name} does not match the checkpoint: {cause}. No bundle was written. "
        "If the checkpoint works in transformers, report this with its config.json."
    )
