"""Identifying the machine, so that timings from another one are not used here."""

import platform
from pathlib import Path

from blockdraft.bundle.manifest import FUSED, ONNX_RUNTIME, Manifest, Setup
from blockdraft.engines.backends import Backend


def describe_setup(manifest: Manifest, backend: Backend, threads: int) -> Setup:
    drafter = manifest.drafter.precisions[backend.precision].decoder.xxh3 if manifest.drafter else ""
    if backend.gpu:
        return Setup(backend.gpu.name, 1, backend.name, backend.precision, drafter)
    engine = FUSED if backend.is_fused() else ONNX_RUNTIME
    return Setup(cpu_name(), threads, engine, backend.precision, drafter)


def cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    first = cpuinfo.read_text().partition("\n\n")[0] if cpuinfo.exists() else ""
    facts = {
        key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first.splitlines())
    }
    if "model name" in facts:
        return f"{facts['model name']} (family {facts.get('cpu family')}, model {facts.get('model')})"
    return f"{platform.machine()} {facts.get('CPU part', platform.processor())}".strip()
