"""When another drafter is likely to pay, and the command that gives it."""

import re
import shlex

from blockdraft.bundle.manifest import Manifest

# Each pattern maps to the smallest checkpoint that has the same vocabulary and training.
_SIBLINGS = {
    r"(google-t5/)?t5-(base|large|3b|11b)": "google-t5/t5-small",
    r"google/flan-t5-(base|large|xl|xxl)": "google/flan-t5-small",
}
_GOOD_SPEED_UP = 2.0  # A trained drafter is faster than this on text like its training text.
_MAX_BATCH_SIZE = 4  # in larger batches on a CPU, no drafter gains much


def after_export(bundle: str, manifest: Manifest) -> list[str]:
    if manifest.drafter is not None:
        return []
    lead = "Unless its outputs copy their sources, a trained drafter is likely to be faster"
    return _train(bundle, manifest, lead) + _sibling(bundle, manifest)


def after_bench(bundle: str, manifest: Manifest, speed_up: float, batch_size: int) -> list[str]:
    if speed_up >= _GOOD_SPEED_UP or batch_size > _MAX_BATCH_SIZE:
        return []
    advice = _train(bundle, manifest, "A drafter trained on text like this is likely to be faster")
    return advice + ([] if manifest.drafter else _sibling(bundle, manifest))


def _train(bundle: str, manifest: Manifest, lead: str) -> list[str]:
    """A drafter of speech has to learn to hear, so a short run of training is not likely to pay."""
    command = shlex.join(["blockdraft", "train", bundle, "--sources", "FILE"])
    return [] if manifest.speech else [f"{lead}: {command}"]


def _sibling(bundle: str, manifest: Manifest) -> list[str]:
    return [
        f"A smaller sibling needs no training: {shlex.join(['blockdraft', 'attach', bundle, sibling])}"
        for pattern, sibling in _SIBLINGS.items()
        if re.fullmatch(pattern, manifest.origin.name)
    ]
