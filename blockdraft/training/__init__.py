"""Distil a verifier and train a drafter for it. This package needs the `export` extra."""

from blockdraft.extras import require_extra

require_extra("cpu", "export")

from blockdraft.training.options import TrainingOptions  # noqa: E402
from blockdraft.training.pipeline import train_drafter  # noqa: E402
from blockdraft.training.selection import Outcome  # noqa: E402

__all__ = ["Outcome", "TrainingOptions", "train_drafter"]
