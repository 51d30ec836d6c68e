"""Decide whether a new drafter replaces the attached one. Both are measured as they would be run."""

from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import AttachedDrafter, Calibration
from blockdraft.bundle.staging import staged
from blockdraft.export.attach import stage_trained, with_drafter
from blockdraft.export.trained_drafter import TrainedDrafter
from blockdraft.generator import Generator
from blockdraft.options import overridden
from blockdraft.runtime.replay import replay
from blockdraft.speech.audio import Samples
from blockdraft.text.loading import load_tokenizer
from blockdraft.text.match_keys import MatchKeys
from blockdraft.training.corpus import Example, by_length
from blockdraft.training.options import TrainingOptions

_BATCH_TOKENS = 512


@dataclass(frozen=True)
class Outcome:
    """All figures are for the same held-out inputs."""

    tokens_per_pass: float
    rival_tokens_per_pass: float | None  # The rival is the drafter that was attached before.
    copy_tokens_per_pass: float | None  # Speech has nothing to copy.
    attached: bool
    weights: Path


def attach_if_better(
    folder: Path, weights: Path, held_out: list[Example], windows: list[Samples], options: TrainingOptions
) -> Outcome:
    """Text is replayed from `held_out`. Speech is decoded from `windows`, since a sibling needs the sound."""
    with staged(folder) as staging:
        current = Bundle.open(folder)  # It may have changed during training, so it is read under the lock.
        manifest = current.manifest
        batches = [
            [(row.source, row.target, row.states) for row in batch]
            for batch in by_length(held_out, _BATCH_TOKENS)
        ]

        match_keys = MatchKeys(load_tokenizer(current))

        def measure(home: Path, drafter: AttachedDrafter | None) -> float:
            if manifest.speech:
                uncalibrated = replace(with_drafter(manifest, drafter), calibration=Calibration())
                return _transcribed(staging.preview(uncalibrated), windows, options)
            bundle = Bundle(home, with_drafter(manifest, drafter))
            return replay(bundle, batches, options.decoding(), options.threads or 1, match_keys)

        new = stage_trained(TrainedDrafter.load(weights), manifest, staging)
        ours, copying = measure(staging.folder, new), None if manifest.speech else measure(folder, None)
        previous = None if manifest.drafter is None else measure(folder, manifest.drafter)
        if attach := options.replace or previous is None or ours >= previous:
            staging.publish(with_drafter(manifest, replace(new, held_out_tokens_per_pass=round(ours, 2))))
    return Outcome(ours, previous, copying, attach, weights)


def _transcribed(bundle: Bundle, windows: list[Samples], options: TrainingOptions) -> float:
    """Return the tokens a pass that the bundle's drafter gives alone, as `bench` counts them."""
    with Generator(bundle, backend="cpu", threads=options.threads) as generator:
        results = generator.transcribe(
            windows, overridden(options.decoding(speech=True), {"drafter": "model"})
        )
    return sum(result.generated_tokens for result in results) / sum(
        result.verifier_passes for result in results
    )
