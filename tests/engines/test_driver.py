"""An error names the extra that the machine's driver can run. The driver is a stub, and the rest is real."""

import os
import shutil
import subprocess
import sys

import pytest

from blockdraft.engines.gpu import driver
from tests.wheels import PROJECT

pytest.importorskip("tensorrt_rtx", reason="tensorrt-rtx has no wheel for this platform")
STUB = "int cuDriverGetVersion(int* version) { *version = %d; return 0; }"


@pytest.mark.skipif(not shutil.which("cc"), reason="it compiles the stub")
def test_a_cuda_12_driver_is_told_of_its_extra(tiny, tmp_path):
    stub = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(stub, input=STUB % 12040, text=True, check=True)
    command = [
        sys.executable,
        "-m",
        "blockdraft",
        "generate",
        tiny("t5").bundle,
        "Hi",
        "--backend=tensorrt-rtx",
    ]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"LD_LIBRARY_PATH": tmp_path}
    )
    assert done.returncode == 1
    assert "This driver runs CUDA 12.4 at most" in done.stderr
    assert done.stderr.endswith("pip install 'blockdraft[tensorrt-rtx-cu12]'\n")


@pytest.mark.parametrize(
    ("cuda", "backend", "extras", "words"),
    [
        (13010, "tensorrt", ["tensorrt"], "Run"),
        (13000, "cuda", ["gpu"], "Run"),
        (12020, "tensorrt", ["tensorrt-cu12"], "CUDA 12.2 at most"),
        (12080, "cuda", ["tensorrt-cu12"], "the cuda backend needs 13"),
        (
            12000,
            "tensorrt",
            ["tensorrt-cu12", "tensorrt"],
            "CUDA 12.0 at most. Use --backend cpu, or install driver 535",
        ),
        (0, "tensorrt-rtx", ["tensorrt-rtx-cu12", "tensorrt-rtx"], "No NVIDIA driver"),
    ],
)
def test_the_advice_names_extras_that_exist(monkeypatch, cuda, backend, extras, words):
    monkeypatch.setattr(driver, "driver_cuda", lambda: cuda)
    advice = driver.installation_advice(backend)
    assert words in advice
    assert [part.partition("]")[0] for part in advice.split("blockdraft[")[1:]] == extras
    assert set(extras) <= set(PROJECT["project"]["optional-dependencies"])
