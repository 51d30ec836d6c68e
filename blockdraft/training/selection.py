"""Whether a new drafter replaces the attached one. Both are measured as they would be run."""

from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import AttachedDrafter
from blockdraft.bundle.staging import staged
from blockdraft.engines.backends import open_graphs
from blockdraft.export.attach import stage_trained, with_drafter
from blockdraft.export.trained_drafter import TrainedDrafter
from blockdraft.runtime.drafting.base import Drafter
from blockdraft.runtime.drafting.copy import CopyDrafter
from blockdraft.runtime.drafting.networks import model_drafter
from blockdraft.runtime.model.host import HostModel
from blockdraft.runtime.text.loading import load_tokenizer
from blockdraft.training.corpus import Example
from blockdraft.training.options import TrainingOptions
from blockdraft.training.replay import replay


@dataclass(frozen=True)
class Outcome:
    """All figures are for the same held-out lines."""

    tokens_per_pass: float
    rival_tokens_per_pass: float | None  # of the drafter that was attached
    copy_tokens_per_pass: float
    attached: bool
    weights: Path


def attach_if_better(
    folder: Path, weights: Path, held_out: list[Example], options: TrainingOptions
) -> Outcome:
    with staged(folder) as staging:
        current = Bundle.open(folder)  # as it is now, and under the lock
        manifest, threads = current.manifest, options.threads or 1

        def load(bundle: Bundle, spec: AttachedDrafter) -> Drafter:
            return model_drafter(
                HostModel(*open_graphs(bundle, spec.precisions[manifest.highest_precision], threads)), spec
            )

        def measure(drafter: Drafter) -> float:
            return replay(drafter, held_out, manifest, options.decoding())

        new = stage_trained(TrainedDrafter.load(weights), manifest, staging)
        ours = measure(load(Bundle(staging.folder, manifest), new))
        old = manifest.drafter
        previous = None if old is None else measure(load(current, old))
        copying = measure(CopyDrafter(load_tokenizer(current)))
        if attach := options.replace or previous is None or ours >= previous:
            staging.publish(with_drafter(manifest, replace(new, held_out_tokens_per_pass=round(ours, 2))))
    return Outcome(ours, previous, copying, attach, weights)
