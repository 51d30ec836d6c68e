"""Build the wheel as an install from a git URL does: from a copy of the source, with nothing built."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PIP = [sys.executable, "-m", "pip", "--quiet"]


def copy_source(folder):
    source = folder / "source"
    shutil.copytree(
        ROOT / "blockdraft", source / "blockdraft", ignore=shutil.ignore_patterns("*.so", "*.pyc")
    )
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    return source


def build_wheel(folder, *, isolated=False, **environment):
    """If `isolated`, pip first installs what the build declares that it needs, which takes seconds."""
    command = [*PIP, "wheel", "--no-deps", "--wheel-dir", folder, copy_source(folder)]
    if not isolated:
        command.append("--no-build-isolation")
    subprocess.run(command, check=True, env=os.environ | environment)
    return next(folder.glob("*.whl"))
