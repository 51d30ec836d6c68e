"""The thread budget. ONNX Runtime's own default counts the host's cores, even inside a container."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path


def available_threads(root: Path = Path("/")) -> int:
    """Count the physical cores that this process may run on, up to its cgroups' CPU quota."""
    # A Mac's efficiency cores are left out, since every operation would wait for them.
    if sys.platform == "darwin" and (
        count := sysctl("hw.perflevel0.physicalcpu") or sysctl("hw.physicalcpu")
    ):
        return int(count)
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores = {
        read_setting(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu
        for cpu in cpus
    }
    return max(1, int(min([len(cores), *_quotas(root)])))


def cgroups(root: Path) -> set[Path]:
    """Return this process's cgroups and their ancestors, whose limits hold too."""
    own = {
        line.split(":", 2)[-1].lstrip("/") for line in read_setting(root / "proc/self/cgroup").splitlines()
    }
    return {folder for path in map(Path, own | {""}) for folder in (path, *path.parents)}


def _quotas(root: Path) -> list[float]:
    """Return the number of CPUs that each cgroup allows, under cgroup v2 or v1."""
    mount, quotas = root / "sys/fs/cgroup", []
    for group in cgroups(root):
        v1 = [read_setting(mount / "cpu" / group / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        quota, period = read_setting(mount / group / "cpu.max").split() or v1
        if quota.isdigit() and period.isdigit():  # Without a limit, the quota is "max" or "-1".
            quotas.append(int(quota) / int(period))
    return quotas


def read_setting(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""


def sysctl(name: str) -> str:
    """Return one of macOS's settings, or nothing if there is none of that name."""
    with suppress(OSError):
        return subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True).stdout.strip()
    return ""
