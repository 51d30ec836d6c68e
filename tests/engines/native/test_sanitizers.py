"""The kernels of a built wheel, under the address and undefined-behaviour sanitizers."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.wheels import build_wheel

atheris = pytest.importorskip("atheris", reason="it is built for Linux on x86-64 alone")
pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="it preloads GCC's sanitizers")

HERE = Path(__file__).parent
SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """`run(script, *arguments)` runs it on the instrumented kernels, and returns its folder and its log."""
    folder = tmp_path_factory.mktemp("sanitized")
    fuzzer, archive = folder / "fuzzer.so", Path(atheris.path()) / "libclang_rt.fuzzer_no_main.a"
    whole = ["-Wl,--whole-archive", archive, "-Wl,--no-whole-archive"]
    subprocess.run(
        ["g++", "-O2", "-shared", "-fPIC", HERE / "coverage.cpp", *whole, "-o", fuzzer], check=True
    )
    wheel = build_wheel(
        folder,
        CXX="g++",
        CXXFLAGS=f"-Og -D_GLIBCXX_ASSERTIONS {SANITIZERS} -fsanitize-coverage=trace-pc",
        LDFLAGS=f"{SANITIZERS} -Wl,--wrap=__sanitizer_cov_trace_pc",
    )
    zipfile.ZipFile(wheel).extractall(site := folder / "site")
    libraries = [subprocess.getoutput(f"g++ -print-file-name={name}.so") for name in ("libasan", "libstdc++")]
    environment = os.environ | {
        "LD_PRELOAD": " ".join([str(fuzzer), *libraries]),  # The sanitizer has the same hooks.
        "ASAN_OPTIONS": "detect_leaks=0:verify_asan_link_order=0",
        "UBSAN_OPTIONS": "abort_on_error=1",  # The fuzzer then saves the input.
        "PYTHONPATH": str(site),
    }

    def run(script, *arguments):
        own, command = tmp_path_factory.mktemp("run"), [sys.executable, HERE / script, *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=own)
        assert done.returncode == 0, done.stderr[-6000:]
        assert done.stdout.startswith(str(site))
        return own, done.stderr

    return run


def test_real_programs_decode_cleanly(run, odd, trained):
    run("trials.py", odd("t5"), odd("bart"), trained("block", True)[0])


def test_the_fuzzer_finds_nothing(run):
    """`FUZZ_SECONDS=1200 pytest -s -k fuzzer` makes a long run, from a new seed."""
    seconds = os.environ.get("FUZZ_SECONDS")
    folder, log = run("fuzz.py", *([f"-max_total_time={seconds}"] if seconds else ["-seed=1", "-runs=1500"]))
    outcomes, features = json.loads((folder / "outcomes.json").read_text()), re.findall(r" ft: (\d+)", log)
    print(outcomes, f"{features[-1]} edges")
    assert len(outcomes) == 3
    assert min(outcomes.values()) > 0.005 * sum(outcomes.values())
    assert 1000 < int(features[0]) < int(features[-1])  # So the kernels' coverage reaches the fuzzer.
