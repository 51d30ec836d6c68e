"""The thread pool under ThreadSanitizer. The scenarios are in `pool_driver.cpp`."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.wheels import ROOT

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="it needs GCC's ThreadSanitizer"
)

KERNELS = ROOT / "blockdraft/engines/native/kernels"
LAUNCHES = 300


def without_aslr():
    """Return the prefix that runs a command at fixed addresses, or none where a container forbids that."""
    prefix = ["setarch", "--addr-no-randomize"]
    is_allowed = shutil.which("setarch") and not subprocess.run([*prefix, "true"]).returncode
    return prefix if is_allowed else []


@pytest.fixture(scope="module")
def drive(tmp_path_factory):
    """`drive(scenario)` runs the driver and returns the finished process.

    The sanitizer dies before `main` if the kernel maps a library outside the range that it expects, which
    is likely with 32 bits of ASLR. Where ASLR cannot be turned off, the driver is launched until it starts.
    """
    driver, prefix = tmp_path_factory.mktemp("pool") / "driver", without_aslr()
    flags = ["-std=c++20", "-g1", "-fsanitize=thread", "-pthread", "-no-pie", f"-I{KERNELS}"]
    subprocess.run(["g++", *flags, Path(__file__).with_name("pool_driver.cpp"), "-o", driver], check=True)

    def run(scenario):
        for _ in range(LAUNCHES):
            # A worker that is never woken makes the driver hang.
            done = subprocess.run([*prefix, driver, scenario], capture_output=True, text=True, timeout=120)
            if done.stdout.startswith("started"):
                return done
        pytest.fail(f"ThreadSanitizer cannot start. Lower vm.mmap_rnd_bits to 28. It said: {done.stderr}")

    return run


@pytest.mark.parametrize("scenario", ["two_callers", "exceptions", "sleeping"])
def test_the_pool_has_no_race(drive, scenario):
    done = drive(scenario)
    assert done.returncode == 0, done.stderr


def test_a_race_is_reported(drive):
    done = drive("racing_work")
    assert done.returncode != 0
    assert "ThreadSanitizer: data race" in done.stderr
