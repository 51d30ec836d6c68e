"""Which of Blockdraft's extras NVIDIA's driver on this machine can run."""

import ctypes
import sys

from blockdraft.extras import install_command

# As CUDA numbers them, these are the versions that come with drivers 535 and 580.
_CUDA_12, _CUDA_13 = 12020, 13000


def driver_cuda() -> int:
    """Return the newest CUDA that the driver runs, or 0 without one. The driver is asked itself, since
    bindings for a newer CUDA may fail to load it."""
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    library.cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
    return version.value


def as_version(cuda: int) -> str:
    return f"{cuda // 1000}.{cuda % 1000 // 10}"


def installation_advice(backend: str) -> str:
    """Say what to install so that this backend runs on this driver."""
    cuda, extra = driver_cuda(), "gpu" if backend == "cuda" else backend
    for_cuda_12 = install_command(f"{'tensorrt' if backend == 'cuda' else backend}-cu12")
    if cuda >= _CUDA_13:
        return f"Run: {install_command(extra)}"
    if cuda >= _CUDA_12:
        cause = f"This driver runs CUDA {as_version(cuda)} at most"
        cause += ", and the cuda backend needs 13, so use TensorRT" * (backend == "cuda")
        return f"{cause}. In an environment without CUDA 13's packages, run: {for_cuda_12}"
    found = f"The driver runs CUDA {as_version(cuda)} at most" if cuda else "No NVIDIA driver was found"
    return (
        f"{found}. Use --backend cpu, or install driver 535 or later and run: {for_cuda_12}. "
        f"With driver 580 or later, run: {install_command(extra)}"
    )
