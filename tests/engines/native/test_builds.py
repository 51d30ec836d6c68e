"""The kernels as other compilers build them, and as Arm processors run them under `qemu-user`."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from functools import cache

import pytest

from blockdraft.engines.native import _kernels
from tests.engines.native import comparison
from tests.engines.native.conftest import ODD
from tests.engines.native.instructions import inner_loops
from tests.wheels import PIP, PROJECT, ROOT, copy_source

ARM_GCC = "aarch64-linux-gnu-g++-11"  # This is the oldest that is supported.
ARM_CLANG = "clang++ --target=aarch64-linux-gnu"
large = pytest.mark.large


def require(*commands):
    if missing := [command for command in commands if not shutil.which(command.split()[0])]:
        pytest.skip(f"it needs {', '.join(missing)}; docs/cpu.md names the packages")


def build(folder, python, **environment):
    """Build the package with `setup.py`, and return the folder to import it from."""
    command = [*python, "setup.py", "--quiet", "build", "--build-lib", folder / "site"]
    subprocess.run(command, check=True, cwd=copy_source(folder), env=os.environ | environment)
    return folder / "site"


def compare(run, site, bundles, folder):
    """Compare a build's best instruction set with ONNX Runtime, and return its name."""
    run("-m", "tests.engines.native.comparison", folder / "scores", *bundles)
    module, instruction_set, scores = pickle.loads((folder / "scores").read_bytes())
    assert module.startswith(str(site))
    assert len(scores) == 2 * len(bundles)
    for (bundle, precision), own in scores.items():
        comparison.assert_as_on_onnx_runtime(own, bundle, precision, comparison.SAVED_SEEDS)
    return instruction_set


def runner(python, *folders):
    def run(*arguments):
        settings = {"PYTHONPATH": os.pathsep.join(map(str, [*folders, ROOT])), "OPENBLAS_NUM_THREADS": "1"}
        command = [*python, "-P", *arguments]
        return subprocess.run(command, check=True, env=os.environ | settings, stdout=subprocess.PIPE).stdout

    return run


@pytest.fixture(scope="module")
def on_arm(tmp_path_factory):
    """`on_arm(compiler, processor)` gives what runs Debian's Arm Python on that build, and its folder."""
    require("qemu-aarch64", "mmdebstrap")
    folder = tmp_path_factory.mktemp("arm")
    root, libraries = folder / "root", folder / "libraries"
    system = ["--variant=extract", "--arch=arm64", "--include=python3,libpython3-dev,libstdc++6", "bookworm"]
    subprocess.run(["mmdebstrap", "--quiet", *system, root], check=True)
    # This fails if any dependency would need a compiler on Arm.
    wheels = ["--only-binary=:all:", "--python-version=3.11", "--constraint", ROOT / "constraints.txt"]
    wheels += ["--platform=manylinux_2_28_aarch64", "--platform=manylinux2014_aarch64"]
    needed = [*PROJECT["project"]["dependencies"], *PROJECT["build-system"]["requires"]]
    subprocess.run([*PIP, "install", "--no-compile", "--target", libraries, *wheels, *needed], check=True)

    def python(processor):
        return ["qemu-aarch64", "-cpu", processor, "-L", root, root / "usr/bin/python3"]

    @cache
    def built(compiler):
        require(compiler)
        settings = {"CXX": compiler, "CPPFLAGS": f"-idirafter {root}/usr/include", "PYTHONPATH": libraries}
        return build(tmp_path_factory.mktemp("build"), python("cortex-a72"), **settings)

    return lambda compiler, processor: (
        runner(python(processor), built(compiler), libraries),
        built(compiler),
    )


@pytest.mark.parametrize("compiler", [ARM_GCC, pytest.param(ARM_CLANG, marks=large)])
@pytest.mark.parametrize(("processor", "best"), [("cortex-a72", "neon"), ("neoverse-n1", "neon-dotprod")])
def test_on_arm_the_kernels_score_as_onnx_runtime_does(on_arm, odd, tmp_path, compiler, processor, best):
    """The first processor lacks the dot product, so using that would end the process."""
    assert compare(*on_arm(compiler, processor), [*map(odd, ODD)], tmp_path) == best


@large
@pytest.mark.real
def test_on_arm_t5_small_translates_as_transformers_does(on_arm, published):
    model, text = published("google-t5/t5-small", task="translation_en_to_de"), "The ferry leaves at noon."
    run, _ = on_arm(ARM_GCC, "neoverse-n1")
    flags = ["--json", "--drafter=int8", "--block-size=4"]
    row = json.loads(run("-m", "blockdraft", "generate", model.bundle, text, *flags))
    expected = model.greedy(f"translate English to German: {text}")
    assert row["token_ids"] == expected[:-1]
    assert row["verifier_passes"] < len(expected) / 2


@large
@pytest.mark.parametrize("compiler", ["g++-11", "clang++"])
def test_other_compilers_kernels_score_as_onnx_runtime_does(odd, tmp_path, compiler):
    require(compiler)
    site = build(tmp_path, [sys.executable], CXX=compiler)
    run = runner([sys.executable], site)
    assert compare(run, site, [*map(odd, ODD)], tmp_path) == _kernels.instruction_sets()[0]


@large
def test_arms_inner_loops_use_its_own_instructions_and_keep_their_sums_in_registers():
    require(ARM_GCC)
    loops = inner_loops("neon_dotprod", ARM_GCC)
    assert len(loops) == 4 * 6
    assert not any(loop.spills for loop in loops.values())
    assert loops["fp16", 6].instructions_per_weight < 3  # The FMAs alone are 1.5.
    assert loops["int8", 6].instructions_per_weight < 0.7
