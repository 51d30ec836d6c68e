"""Naming the processor, so that timings from another one are not used here."""

import platform
import re
import sys
from pathlib import Path

from blockdraft.engines.threads import read_setting, sysctl


def cpu_name(root: Path = Path("/")) -> str:
    if sys.platform == "darwin":
        return sysctl("machdep.cpu.brand_string") or platform.machine()
    cores = [
        dict(re.findall(r"^(.+?)[ \t]*:[ \t]*(.*?) *$", core, re.MULTILINE))
        for core in read_setting(root / "proc/cpuinfo").split("\n\n")
    ]
    # Arm's "model name", if there is one, is the same for all. One chip may have several kinds of core.
    if kinds := {(core.get("CPU implementer"), core["CPU part"]) for core in cores if "CPU part" in core}:
        return f"Arm ({'; '.join(f'implementer {maker}, part {part}' for maker, part in sorted(kinds))})"
    if name := cores[0].get("model name"):
        return f"{name} (family {cores[0].get('cpu family')}, model {cores[0].get('model')})"
    return f"{platform.machine()} {platform.processor()}".strip()
