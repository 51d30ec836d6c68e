"""The wheel works when it is installed outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from blockdraft import extras
from blockdraft.cli import main
from blockdraft.engines.native.program import why_unavailable
from blockdraft.export import export_bundle
from tests.tiny import CORPUS
from tests.tiny_fairseq import save_translator
from tests.wheels import PIP, PROJECT, ROOT, build_wheel, copy_source

large, on_linux = pytest.mark.large, pytest.mark.skipif(sys.platform != "linux", reason="it is for Linux")
NO_GPU = "(no usable GPU|CUDA cannot be loaded).*(pip install|CUDA_VISIBLE_DEVICES)"


@pytest.fixture(scope="module")
def without_engine(tmp_path_factory):
    """This is the wheel that a machine without a compiler builds."""
    return build_wheel(tmp_path_factory.mktemp("wheel"), isolated=True, CC="missing", CXX="missing")


class Environment:
    """A new virtual environment. Its commands find no compiler, no GPU and no network."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder)
        pins = (ROOT / "constraints.txt").read_text()
        (folder / "pins").write_text(re.sub(r"^cuda-bindings.*", "", pins, flags=re.MULTILINE))

    def install(self, *requirements):
        command = [*PIP, "--python", self.folder, "install", "--constraint", self.folder / "pins"]
        subprocess.run([*command, *requirements], check=True)

    def run(self, *arguments):
        settings = {"HF_HUB_OFFLINE": "1", "HOME": os.devnull, "PATH": "", "CUDA_VISIBLE_DEVICES": ""}
        command = [self.folder / "bin/blockdraft", *arguments]
        return subprocess.run(command, capture_output=True, encoding="utf-8", cwd=self.folder, env=settings)


@pytest.fixture
def clean(tmp_path):
    yield Environment(tmp_path / "venv")
    shutil.rmtree(tmp_path / "venv")  # It is large.


@large
@on_linux
@pytest.mark.parametrize("extra", ["tensorrt-rtx", "tensorrt-rtx-cu12"])
def test_an_rtx_extra_alone_builds_engines_and_refuses_to_run_them(tiny, without_engine, clean, extra):
    clean.install("--no-compile", f"{without_engine}[{extra}]")
    bundle, cuda = tiny("t5", "fp32,fp16").bundle, 12 if extra.endswith("cu12") else 13
    installed = clean.run("report").stdout
    assert re.findall(r"(?:cuda-bindings |rtx_cu(?=\d+ ))(\d+)", installed) == [str(cuda)] * 2
    assert "onnxruntime" not in installed
    assert clean.run("build", bundle, "--engine-dir=engines").returncode == 0
    done = clean.run("generate", bundle, "Hi", "--backend=tensorrt-rtx", "--engine-dir=engines")
    assert (done.returncode, done.stdout) == (1, "")
    assert re.fullmatch(f"Error: .*{NO_GPU}.*\n", done.stderr), done.stderr


@large
@on_linux
@pytest.mark.parametrize(
    ("extra", "backend", "refusal"),
    [
        ("gpu", "cuda", NO_GPU),
        ("tensorrt", "tensorrt", "tensorrt cannot be loaded.*pip install"),
        ("tensorrt-cu12", "tensorrt", "tensorrt cannot be loaded.*pip install"),
    ],
    ids=["gpu", "tensorrt", "tensorrt-cu12"],
)
def test_another_gpu_extra_imports_and_refuses_clearly(tiny, without_engine, clean, extra, backend, refusal):
    """This leaves out 2 GB of CUDA's libraries, and TensorRT, whose libraries are not on PyPI."""
    listed = PROJECT["project"]["optional-dependencies"][extra]
    others = [line.replace("[cuda,cudnn]", "") for line in listed if not line.startswith(("tens", "block"))]
    clean.install("--no-compile", without_engine, *others)
    done = clean.run("generate", tiny("t5").bundle, "Hi", "--backend", backend)
    assert done.returncode == 1
    assert re.fullmatch(f"Error: .*{refusal}.*\n", done.stderr), done.stderr


@large
@on_linux
def test_the_repaired_wheel_alone_is_small_and_decodes_offline_from_a_read_only_bundle(
    cli, tiny, clean, bundle_copy, tmp_path
):
    tools = Path(sys.executable).parent
    repair = [
        tools / "auditwheel",
        "repair",
        "-w",
        tmp_path / "repaired",
        build_wheel(tmp_path, isolated=True),
    ]
    subprocess.run(repair, check=True, env=os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"})
    [wheel] = (tmp_path / "repaired").iterdir()
    assert "manylinux" in wheel.name
    assert ("-cp312-abi3-" in wheel.name) == (sys.version_info >= (3, 12))
    names = {Path(name).name for name in zipfile.ZipFile(wheel).namelist()}
    assert {"py.typed", "page.html", "main.js", "page.css", "report.html"} <= names
    assert len([name for name in names if ".so" in name]) == 1  # No library had to be added.
    clean.install("--only-binary=:all:", wheel)
    files = [path for path in (clean.folder / "lib").rglob("*") if path.is_file()]
    assert any(path.suffix == ".pyc" for path in files)
    assert sum(path.stat().st_size for path in files) < 150e6

    bundle = bundle_copy(tiny("t5", "fp32,fp16", calm=True, max_length=14).bundle)
    # Root can write anywhere, so the times are compared too.
    before = {path: path.stat().st_mtime_ns for path in [bundle, *bundle.iterdir()]}
    bundle.chmod(0o555)
    done = clean.run("generate", bundle, CORPUS[0])
    assert done.stdout == cli("generate", bundle, CORPUS[0]).stdout != ""
    assert "ONNX Runtime" not in done.stderr
    assert {path: path.stat().st_mtime_ns for path in [bundle, *bundle.iterdir()]} == before
    bundle.chmod(0o755)
    assert clean.run("--version").stdout.startswith("blockdraft, version ")
    assert "with 3 of 3 equal" in clean.run("report", bundle).stdout
    paper = export_bundle(save_translator(tmp_path / "paper")[0], tmp_path / "fairseq").folder
    for extra, arguments in [
        ("cpu,export", ["export", "model", "-o", "out"]),
        ("serve", ["serve", bundle]),
        ("ray", ["generate", bundle, "Hi", "--replicas=2"]),
        ("gpu", ["generate", bundle, "Hi", "--backend=cuda"]),
        ("cpu", ["generate", bundle, "Hi", "--backend=onnxruntime"]),
        ("cpu", ["generate", bundle, "Hi", "--precision=fp16"]),
        ("fairseq", ["generate", paper, "Hi"]),
    ]:
        assert clean.run(*arguments).stderr.endswith(f"pip install 'blockdraft[{extra}]'\n")
    clean.install("--no-compile", f"{wheel}[cpu]")
    assert clean.run("generate", paper, "Hi", "--raw", "--backend=onnxruntime").returncode == 0


@large
def test_without_a_compiler_it_says_so_and_decodes_on_onnx_runtime(cli, tiny, without_engine, clean):
    arguments = ["generate", tiny("t5", max_length=14).bundle, CORPUS[0]]
    clean.install("--no-compile", without_engine)
    assert re.fullmatch(
        r"Error: .*no C\+\+ compiler was found.*blockdraft\[cpu]'\n", clean.run(*arguments).stderr
    )
    clean.install("--no-compile", f"{without_engine}[cpu]")
    done = clean.run(*arguments)
    assert done.stdout == cli(*arguments).stdout != ""
    assert done.stderr.count("install a C++20 compiler") == 1


@pytest.mark.skipif(sys.platform == "win32", reason="nothing is compiled there")
def test_a_compiler_that_fails_is_an_error_with_its_output_and_a_way_round(tmp_path, capfd):
    (compiler := tmp_path / "c++").write_text(
        "#!/bin/sh\necho 'fatal error: Python.h is missing' >&2; exit 1\n"
    )
    compiler.chmod(0o755)
    with pytest.raises(subprocess.CalledProcessError):
        build_wheel(tmp_path / "first", CXX=str(compiler))
    printed = capfd.readouterr().err
    assert "fatal error: Python.h is missing" in printed
    assert "set BLOCKDRAFT_NO_ENGINE=1" in printed
    wheel = build_wheel(tmp_path / "second", CXX=str(compiler), BLOCKDRAFT_NO_ENGINE="1")
    assert wheel.name.endswith("py3-none-any.whl")


def test_a_source_archive_has_the_kernels_even_if_it_was_made_without_a_compiler(tmp_path):
    command, source = [sys.executable, "setup.py", "--quiet", "sdist", "--formats=zip"], copy_source(tmp_path)
    subprocess.run(command, check=True, cwd=source, env=os.environ | {"CXX": "missing"})
    names = {Path(name).name for name in zipfile.ZipFile(next(source.glob("dist/*"))).namelist()}
    assert names >= {path.name for path in (source / "blockdraft/engines/native/kernels").iterdir()}


@pytest.mark.parametrize(
    ("platform", "cause"), [("win32", "does not run on Windows"), ("linux", "no C++ compiler was found")]
)
def test_the_reason_for_having_no_fused_engine_is_true(monkeypatch, platform, cause):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "blockdraft.engines.native._kernels", None)
        patch.setattr("sys.platform", platform)
        reason = why_unavailable()
    assert cause in reason
    assert ("compiler" in reason) == (platform == "linux")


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
