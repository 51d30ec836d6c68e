"""Opening bundles: moved, damaged, from the future, or made on first use."""

import shutil
import subprocess
import sys

import pytest

from blockdraft import Generator, Options
from blockdraft.checkpoints import cache_folder
from blockdraft.errors import BundleError, CheckpointError
from tests.drafters import full_ids
from tests.tiny import CORPUS, edit_json

WITHOUT_EXPORT_PACKAGES_OR_NETWORK = """
import socket, sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "onnx", "huggingface_hub"]))
socket.socket.connect = None
from blockdraft.cli import main
main()
"""


@pytest.fixture
def bundle(tiny, tmp_path):
    return shutil.copytree(tiny("marian").bundle, tmp_path / "moved")


@pytest.mark.parametrize("family", ["marian", "t5"])
def test_a_moved_bundle_decodes_offline_without_torch(tiny, tmp_path, family):
    moved = shutil.copytree(tiny(family).bundle, tmp_path / "moved")
    command = [sys.executable, "-c", WITHOUT_EXPORT_PACKAGES_OR_NETWORK, "generate", moved, CORPUS[0]]
    done = subprocess.run([*command, "--raw", "--max-new-tokens=9"], capture_output=True, encoding="utf-8")
    expected = tiny(family).tokenizer.decode(
        tiny(family).greedy(CORPUS[0], max_new_tokens=9), skip_special_tokens=True
    )
    assert done.stdout == expected.strip() + "\n"
    assert done.stderr == "Using the cpu backend in fp32\n"


def test_a_checkpoint_without_the_export_extra_names_the_fix(tiny):
    command = [
        sys.executable,
        "-c",
        WITHOUT_EXPORT_PACKAGES_OR_NETWORK,
        "generate",
        tiny("t5").checkpoint,
        "Hi",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.count("\n") == 1
    assert "pip install 'blockdraft[export]'" in done.stderr


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "name", ["weights", "programs", "encoder", "decoder", "source", "target", "vocabulary"]
)
@pytest.mark.parametrize(
    "damage", [lambda path: path.unlink(), lambda path: path.write_bytes(b"cut"), flip_a_bit]
)
def test_a_damaged_file_is_named(bundle, name, damage):
    path = next(bundle.glob(f"{name}-*"))
    damage(path)
    with pytest.raises(BundleError, match=f"damaged: {path.name}.*export it again"):
        Generator.load(bundle, backend="onnxruntime" if path.suffix == ".onnx" else "cpu")


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


MANIFEST_FAULTS = [
    ("has no manifest.json", lambda path: path.unlink()),
    ("damaged", lambda path: path.write_bytes(b"\xff{")),
    ("damaged.*rules", lambda path: edit_json(path, rules=None)),
    ("damaged.*purpose", lambda path: replace_in(path, '"translation"', '"poetry"')),
    ("damaged.*name", lambda path: replace_in(path, '"weights-', '"../weights-')),
    ("damaged.*vocabulary", lambda path: replace_in(path, '"vocabulary"', '"words"')),
    ("damaged.*start_token", lambda path: replace_in(path, '"start_token": 2', '"start_token": null')),
    ("format 99.*Upgrade", lambda path: edit_json(path, format_version=99, rules="reshaped")),
]


@pytest.mark.parametrize(("message", "damage"), MANIFEST_FAULTS)
def test_a_bad_manifest_is_explained(bundle, message, damage):
    damage(bundle / "manifest.json")
    with pytest.raises(BundleError, match=message):
        Generator.load(bundle)


@pytest.mark.parametrize("changes", [False, pytest.param(True, marks=pytest.mark.large)])
def test_a_checkpoint_is_exported_once_and_again_when_it_changes(tiny, tmp_path, changes):
    checkpoint = shutil.copytree(tiny("t5").checkpoint, tmp_path / "checkpoint")
    with Generator.load(checkpoint, prefix="say: ") as generator:
        [result] = generator.generate(CORPUS[0], Options(max_new_tokens=9))
        manifest = generator.bundle.folder / "manifest.json"
    assert full_ids(result) == tiny("t5").greedy("say: " + CORPUS[0], max_new_tokens=9)
    assert manifest.is_relative_to(cache_folder())
    written = manifest.stat().st_mtime_ns
    Generator.load(checkpoint, prefix="say: ").close()
    assert manifest.stat().st_mtime_ns == written
    if changes:
        edit_json(checkpoint / "config.json", model_type="gpt2")
        with pytest.raises(CheckpointError, match="family 'gpt2'"):
            Generator.load(checkpoint, prefix="say: ")
