"""The wheel works when it is installed outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import venv

import pytest

from blockdraft import extras
from blockdraft.cli import main
from tests.tiny import CORPUS
from tests.wheels import PIP, ROOT, build_wheel

NO_GPU = "(no usable GPU|CUDA cannot be loaded).*driver 580"


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """This environment has no extra, and the wheel that a machine without a compiler builds."""
    folder = tmp_path_factory.mktemp("installed")
    venv.create(folder / "venv")
    install(folder / "venv", build_wheel(folder, isolated=True, CC="missing", CXX="missing"))
    return folder / "venv"


def install(environment, *arguments):
    pinned = ["--no-compile", "--constraint", ROOT / "constraints.txt"]
    subprocess.run([*PIP, "--python", environment, "install", *pinned, *arguments], check=True)


@pytest.fixture
def with_extra(bare, tmp_path):
    """Install an extra's packages beside that environment, and return what runs the command with them."""

    def add(extra, without=r"$^"):
        listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"][
            extra
        ]
        install(
            bare, "--target", tmp_path / extra, *filter(None, (re.sub(without, "", line) for line in listed))
        )
        settings = {"HF_HUB_OFFLINE": "1", "HOME": os.devnull, "PYTHONPATH": str(tmp_path / extra)}
        settings["CUDA_VISIBLE_DEVICES"] = ""
        return lambda *arguments: subprocess.run(
            [bare / "bin/blockdraft", *arguments],
            capture_output=True,
            encoding="utf-8",
            cwd=tmp_path,
            env=settings,
        )

    yield add
    for folder in tmp_path.iterdir():  # they are large
        shutil.rmtree(folder, ignore_errors=True)


@pytest.mark.large
@pytest.mark.skipif(sys.platform != "linux", reason="the GPU packages are for Linux")
@pytest.mark.parametrize(
    ("extra", "backend", "without", "refusal"),
    [
        ("tensorrt-rtx", "tensorrt-rtx", r"$^", NO_GPU),
        # Both leave out what cannot be installed here: 2 GB of libraries, and a package that is not on PyPI.
        ("gpu", "cuda", r"\[cuda,cudnn]", NO_GPU),
        ("tensorrt", "tensorrt", r"^tensorrt.*", "tensorrt cannot be loaded.*blockdraft.tensorrt"),
    ],
    ids=["tensorrt-rtx", "gpu", "tensorrt"],
)
def test_a_gpu_extra_alone_imports_and_refuses_clearly(
    tiny, with_extra, tmp_path, extra, backend, without, refusal
):
    run, bundle = with_extra(extra, without), tiny("t5", max_length=14).bundle
    assert not list(tmp_path.glob("*/onnxruntime-*"))
    done = run("generate", bundle, "Hi", "--backend", backend)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert re.search(refusal, done.stderr), done.stderr
    if extra == "tensorrt-rtx":
        assert run("build", bundle, "--engine-dir=engines").returncode == 0


@pytest.mark.large
def test_with_cpu_alone_the_wheel_is_small_and_decodes_offline_from_a_read_only_bundle(
    cli, tiny, bare, with_extra, bundle_copy, tmp_path
):
    run = with_extra("cpu")
    installed = [path for folder in (bare, tmp_path / "cpu") for path in folder.rglob("*") if path.is_file()]
    sizes = {re.split("site-packages/|/cpu/", path.as_posix())[-1]: path.stat().st_size for path in installed}
    assert sum(sizes.values()) < 215e6  # This is without bytecode. CLD2 and pyromark take 17 MB of it.
    assert {"py.typed", "page.html", "main.js", "page.css", "report.html"} <= {
        path.name for path in installed if "blockdraft" in path.parts[-4:]
    }
    assert not [path for path in installed if path.parts[-2:] == ("torch", "version.py")]

    bundle = bundle_copy(tiny("t5", max_length=14).bundle)
    # Root can write anywhere, so the times are compared too.
    before = {path: path.stat().st_mtime_ns for path in [bundle, *bundle.iterdir()]}
    bundle.chmod(0o555)
    done = run("generate", bundle, CORPUS[0])
    assert done.stdout == cli("generate", bundle, CORPUS[0]).stdout != ""
    assert done.stderr.count("install a C++20 compiler") == 1
    assert {path: path.stat().st_mtime_ns for path in [bundle, *bundle.iterdir()]} == before
    bundle.chmod(0o755)
    assert run("--version").stdout.startswith("blockdraft, version ")
    for extra, arguments in {
        "export": ["export", "model", "-o", "out"],
        "serve": ["serve", bundle],
        "ray": ["generate", bundle, "Hi", "--replicas=2"],
        "gpu": ["generate", bundle, "Hi", "--backend=cuda"],
    }.items():
        assert run(*arguments).stderr.endswith(f"Run: pip install 'blockdraft[{extra}]'\n")


def test_both_onnx_runtimes_at_once_are_refused_with_the_fix(cli, tiny, tmp_path, monkeypatch):
    bundle = tiny("t5", max_length=14).bundle
    (tmp_path / "onnxruntime_gpu-1.32.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    stderr = cli("generate", bundle, "Hi").stderr
    assert f"pip uninstall -y onnxruntime onnxruntime-gpu && {extras.install_command('cpu')}" in stderr


@pytest.mark.parametrize("command", main.commands)
def test_help_has_an_example(cli, command):
    assert f"  blockdraft {command} " in cli(command, "--help").stdout


def test_help_imports_nothing_heavy():
    script = (
        "import sys, blockdraft.cli; print({'numpy', 'tokenizers', 'fastapi', 'asyncio'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"
