"""Identifying the machine, so that timings from another one are not used here."""

import platform
from pathlib import Path


def cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    first = cpuinfo.read_text().partition("\n\n")[0] if cpuinfo.exists() else ""
    facts = {
        key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first.splitlines())
    }
    if "model name" in facts:
        return f"{facts['model name']} (family {facts.get('cpu family')}, model {facts.get('model')})"
    return f"{platform.machine()} {facts.get('CPU part', platform.processor())}".strip()
