"""Distilling a verifier and training a drafter for it. Needs the `export` extra."""

from blockdraft.extras import require_extra

require_extra("cpu", "export")

from blockdraft.training.options import TrainingOptions  # noqa: E402
from blockdraft.training.pipeline import train_drafter  # noqa: E402
from blockdraft.training.selection import Outcome  # noqa: E402

__all__ = ["Outcome", "TrainingOptions", "train_drafter"]
