"""The memory that a long source needs on the CPU, and the memory that there is."""

import math
import os
from pathlib import Path

from blockdraft.bundle.manifest import Manifest
from blockdraft.engines.threads import cgroups, read_setting

_SCORE_TENSORS = 5  # of [heads, source, source], that an unfused encoder holds at its peak


def source_bytes(manifest: Manifest, tokens: int, *, is_fused: bool) -> int:
    """An estimate for one source, besides the weights: on the fused engine, or else on ONNX Runtime."""
    model = manifest.model
    cache = 2 * model.decoder_layers * model.decoder_heads * model.head_size * tokens
    return 4 * (2 * cache + (0 if is_fused else _SCORE_TENSORS * model.decoder_heads * tokens**2))


def total_memory(root: Path = Path("/")) -> float:
    """Return the machine's memory in bytes, up to the limits of this process's cgroups in v2 or v1."""
    physical = (
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
    )
    mount = root / "sys/fs/cgroup"
    limits = [
        read_setting(path)
        for group in cgroups(root)
        for path in (mount / group / "memory.max", mount / "memory" / group / "memory.limit_in_bytes")
    ]
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])
