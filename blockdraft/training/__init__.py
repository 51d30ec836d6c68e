"""Distilling a verifier and training a drafter for it. Needs the `export` extra."""

from blockdraft.errors import require_extra

require_extra("export")

from blockdraft.training.options import TrainingOptions  # noqa: E402
from blockdraft.training.pipeline import train_drafter  # noqa: E402
from blockdraft.training.selection import Outcome  # noqa: E402

__all__ = ["Outcome", "TrainingOptions", "train_drafter"]
