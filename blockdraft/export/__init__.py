"""Checkpoints to bundles, and parity between the two. Needs the `export` extra."""

from blockdraft.extras import require_extra

require_extra("cpu", "export")

from blockdraft.export.attach import attach_drafter  # noqa: E402
from blockdraft.export.pipeline import export_bundle  # noqa: E402
from blockdraft.export.readers.fairseq.text import FairseqText  # noqa: E402
from blockdraft.export.upgrade import upgrade_bundle  # noqa: E402

__all__ = ["FairseqText", "attach_drafter", "export_bundle", "upgrade_bundle"]
