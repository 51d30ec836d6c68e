"""The wheel, installed outside the checkout."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from blockdraft import extras
from blockdraft.cli import main
from tests.tiny import CORPUS

ROOT = Path(__file__).parents[1]


def test_with_cpu_alone_the_wheel_is_small_and_decodes_offline_from_a_read_only_bundle(
    cli, tiny, bundle_copy, tmp_path
):
    pip = [sys.executable, "-m", "pip", "--quiet", "--python", tmp_path / "venv"]
    venv.create(tmp_path / "venv")
    subprocess.run([*pip[:4], "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    [wheel] = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--constraint", ROOT / "constraints.txt", f"{wheel}[cpu]"], check=True)
    installed = [path for path in (tmp_path / "venv").rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in installed) < 250e6
    assert {"py.typed", "page.html", "report.html"} <= {
        path.name for path in installed if "blockdraft" in path.parts[-3:]
    }
    assert not [
        path
        for path in installed
        if path.parent.name == "torch" and path.parent.parent.name == "site-packages"
    ]

    def run(*arguments):
        command, settings = (
            [tmp_path / "venv/bin/blockdraft", *arguments],
            {"HF_HUB_OFFLINE": "1", "HOME": os.devnull},
        )
        return subprocess.run(command, capture_output=True, encoding="utf-8", cwd=tmp_path, env=settings)

    bundle = bundle_copy(tiny("t5", max_length=14).bundle)
    before = {
        path: path.stat().st_mtime_ns for path in [bundle, *bundle.iterdir()]
    }  # root can write anywhere
    bundle.chmod(0o555)
    assert run("generate", bundle, CORPUS[0]).stdout == cli("generate", bundle, CORPUS[0]).stdout != ""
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
