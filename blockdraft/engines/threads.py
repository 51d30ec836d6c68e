"""The thread budget. ONNX Runtime's own default counts the host's cores, even inside a container."""

import os
from contextlib import suppress
from pathlib import Path


def available_threads(root: Path = Path("/")) -> int:
    """Physical cores that this process may run on, capped by its cgroup's CPU quota."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores = {
        _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus
    }
    return max(1, int(min([len(cores), *_quotas(root)])))


def _quotas(root: Path) -> list[float]:
    """In CPUs, for this process's cgroup and those above it, in cgroup v2 or v1."""
    own = {line.split(":", 2)[-1].lstrip("/") for line in _read(root / "proc/self/cgroup").splitlines()}
    mount = root / "sys/fs/cgroup"
    quotas = []
    for group in {folder for path in map(Path, own | {""}) for folder in (path, *path.parents)}:
        v1 = [_read(mount / "cpu" / group / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        quota, period = _read(mount / group / "cpu.max").split() or v1
        if quota.isdigit() and period.isdigit():  # no limit is "max" or "-1"
            quotas.append(int(quota) / int(period))
    return quotas


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""
