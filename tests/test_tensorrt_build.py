"""The graphs stay within what TensorRT accepts. Building needs no GPU; the engines are not run."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import onnx
import pytest

from blockdraft.export import export_bundle
from tests.tiny import FAMILIES
from tests.tiny_fairseq import save_translator

pytestmark = pytest.mark.skipif(
    not find_spec("tensorrt_rtx"), reason="tensorrt-rtx has no wheel for this platform"
)


def build(*graphs):
    script = Path(__file__).with_name("rtx_build.py")
    return subprocess.run([sys.executable, script, *graphs], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("family", "rules"), [*((it, {}) for it in FAMILIES), ("t5", {"repetition_penalty": 1.3})], ids=str
)
def test_both_graphs_compile(tiny, family, rules):
    built = build(*tiny(family, **rules).bundle.glob("*.onnx"))
    assert built.returncode == 0, built.stderr
    assert [int(size) > 0 for size in built.stdout.split()] == [True, True]


@pytest.mark.parametrize(("kind", "own_encoder"), [("step", False), ("block", True)])
def test_a_trained_drafter_compiles(trained, kind, own_encoder):
    built = build(*trained(kind, own_encoder)[0].glob("drafter-*.onnx"))
    assert len(built.stdout.split()) == 2, built.stderr


def test_a_fairseq_drafter_compiles(tmp_path):
    verifier, drafter = save_translator(tmp_path)
    built = build(*export_bundle(verifier, tmp_path / "bundle", drafter=drafter).folder.glob("*.onnx"))
    assert len(built.stdout.split()) == 4, built.stderr


def test_the_builder_rejects_a_cache_that_it_cannot_alias(tiny, tmp_path):
    model = onnx.load(next(tiny("t5").bundle.glob("decoder*.onnx")))
    for value in [*model.graph.input, *model.graph.output]:
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param == "capacity":
                axis.dim_param = "history"  # left dynamic
    onnx.save(model, tmp_path / "dynamic.onnx")
    assert build(tmp_path / "dynamic.onnx").returncode != 0
