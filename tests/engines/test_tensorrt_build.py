"""`build` runs the real TensorRT-RTX builder, which needs no GPU. The engines are not run."""

import gc
import json
import re
import sys
from collections import Counter
from importlib.util import find_spec
from unittest.mock import patch

import onnx
import pytest

from blockdraft.bundle.folder import Bundle
from blockdraft.calibration import CalibrationOptions, calibrate_bundle
from blockdraft.engines.gpu.limits import Limits
from blockdraft.engines.tensorrt.build import BuildJob, build_engines, compile_in_child
from blockdraft.engines.tensorrt.compile import compile_graph
from blockdraft.engines.tensorrt.library import import_tensorrt
from blockdraft.engines.tensorrt.log import runtime_errors, trt_logger
from blockdraft.engines.tensorrt.rewrites import accumulate_in_fp32
from blockdraft.errors import EngineError
from blockdraft.export import export_bundle
from tests.engines.engine_log import decoder_layers
from tests.tiny import FAMILIES
from tests.tiny_fairseq import save_translator

pytestmark = pytest.mark.skipif(
    not find_spec("tensorrt_rtx"), reason="tensorrt-rtx has no wheel for this platform"
)


def build(bundle, folder, **settings):
    """Build in this process, since each child would take seconds to load the builder."""
    with patch("blockdraft.engines.tensorrt.build.compile_in_child", compile_graph):
        engines = build_engines(bundle, backend="tensorrt-rtx", engine_dir=folder / "engines", **settings)
    assert {engine.read_bytes()[:4] for engine in engines} == {b"vtrt"}  # This is the format's magic number.
    forms = {json.loads(engine.with_suffix(".json").read_text())["form"] for engine in engines}
    assert forms == {"full"} or "graphs" in settings  # Otherwise a plainer graph would hide a failure.
    return [engine.stem for engine in engines]


def large_except(cases, *usual):
    return [pytest.param(case, marks=[] if case in usual else pytest.mark.large) for case in cases]


@pytest.mark.parametrize("family", large_except(FAMILIES, "t5", "bart", "nllb"))
def test_every_family_compiles_in_fp16(tiny, family, tmp_path):
    assert build(tiny(family, "fp32,fp16").bundle, tmp_path) == [
        "verifier-encoder-fp16",
        "verifier-decoder-fp16",
    ]


def test_the_command_compiles_fp32_with_a_penalty_records_it_and_then_skips_it(cli, tiny, bundle_copy):
    bundle = bundle_copy(tiny("t5", repetition_penalty=1.3).bundle)
    command = ["build", bundle, "--backend=tensorrt-rtx", "--max-batch-size=1", "--max-new-tokens=50"]
    assert "Building verifier-decoder-fp32.engine (2 of 2)" in cli(*command).stderr
    record = json.loads(next(bundle.glob("engines/*/*/verifier-decoder-fp32.json")).read_text())
    assert record["graph"] == Bundle.open(bundle).manifest.precisions["fp32"].decoder.xxh3
    assert record["profile"]["block"] == [1, 16, 32]
    assert record["profile"]["capacity"] == [280, 280, 280]
    assert cli(*command).stderr.count("is up to date") == 2


@pytest.mark.parametrize("kind", large_except(["sibling", "step", "block", "fairseq"], "block"))
def test_every_kind_of_drafter_compiles_in_fp16(tiny, trained, tmp_path, kind):
    if kind == "fairseq":
        verifier, drafter = save_translator(tmp_path / "paper")
    else:
        verifier = tiny("t5", calm=True, max_length=14).checkpoint
        drafter = verifier if kind == "sibling" else trained(kind, kind == "block")[0]
    export_bundle(verifier, tmp_path / "bundle", precision="fp16", drafter=drafter)
    assert build(tmp_path / "bundle", tmp_path)[-2:] == ["drafter-encoder-fp16", "drafter-decoder-fp16"]


@pytest.mark.parametrize("family", large_except(["t5-1.1", "bart"], "bart"))
def test_calibrated_int8_compiles(cli, tiny, family, bundle_copy, sources, tmp_path):
    bundle = bundle_copy(tiny(family, max_length=8).bundle)
    assert "--precision int8-qdq" in cli("build", bundle, "--backend=tensorrt-rtx", "--precision=int8").stderr
    options = CalibrationOptions(
        precision="int8", minutes=0.005, checkpoint=str(tiny(family, max_length=8).checkpoint), threads=1
    )
    with pytest.MonkeyPatch.context() as patch:  # random weights are too sensitive for much to be quantised
        patch.setattr("blockdraft.export.precision.sensitivity.TOLERANCE", 100)
        calibrate_bundle(bundle, sources, options=options)
    graph = onnx.load(bundle / Bundle.open(bundle).manifest.precisions["int8-qdq"].decoder.name).graph
    kinds = Counter(node.op_type for node in graph.node)
    assert kinds["DequantizeLinear"] == 2 * kinds["QuantizeLinear"] == 2 * kinds["Gemm"] > 0
    assert build(bundle, tmp_path, precision="int8") == [
        "verifier-encoder-int8-qdq",
        "verifier-decoder-int8-qdq",
    ]


@pytest.mark.parametrize("family", large_except(["t5", "t5-1.1", "bart"], "t5"))
def test_with_fp32_sums_every_weight_stays_fp16_and_no_layer_writes_a_whole_cache(tiny, family):
    bundle = Bundle.open(tiny(family, "fp32,fp16").bundle)
    layers = decoder_layers(bundle, "fp16")
    products = [layer for layer in layers if layer.weight_bytes]
    assert len(products) > 5 * bundle.manifest.model.decoder_layers
    assert {kind for layer in products for shape, kind in layer.constants.values() if len(shape) > 1} == {
        "Half"
    }
    capacity = Limits.of(bundle.manifest).axes(bundle.manifest, "verifier")["capacity"]
    written = [name for layer in layers for name, (shape, _) in layer.outputs.items() if capacity in shape]
    # Only the caches themselves have that size, and they are updated in place.
    assert sorted(written) == [
        f"self_{part}.{layer}.updated"
        for part in ("key", "value")
        for layer in range(bundle.manifest.model.decoder_layers)
    ]


@pytest.mark.parametrize("family", large_except(FAMILIES, "t5", "bart"))
@pytest.mark.parametrize("form", ["no-casts", "no-slice"])
def test_the_plainer_graphs_compile(tiny, family, form, tmp_path):
    assert len(build(tiny(family, "fp32,fp16").bundle, tmp_path, graphs=form)) == 2
    record = json.loads(next(tmp_path.rglob("verifier-decoder-fp16.json")).read_text())
    assert record["form"] == form
    assert record["inputs"]["attention_mask"][0][-1] == ("window" if form == "no-casts" else "capacity")


def test_attention_in_fp32_compiles(tiny, tmp_path):
    """It is meant for TensorRT 11.3 and later, but only RTX can be tried."""
    with patch(
        "blockdraft.engines.tensorrt.compile.accumulate_in_fp32", lambda model, **_: accumulate_in_fp32(model)
    ):
        assert len(build(tiny("t5", "fp32,fp16").bundle, tmp_path)) == 2


def test_rtx_is_told_not_to_allocate_as_it_runs(tiny, tmp_path):
    trt, flags = import_tensorrt("tensorrt-rtx"), []

    def record(builder, network, config):
        flags.append(config.get_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION))
        return b"vtrt"

    with patch.object(trt.Builder, "build_serialized_network", record):
        build(tiny("t5").bundle, tmp_path)
    assert flags == [True, True]


@pytest.mark.real
@pytest.mark.large
def test_t5_small_compiles_in_fp16(tmp_path):
    export_bundle("google-t5/t5-small", tmp_path / "bundle", precision="fp16")
    assert len(build(tmp_path / "bundle", tmp_path)) == 2


@pytest.mark.parametrize("fault", ["parsing", "building"])
def test_a_failure_is_told_in_the_builders_words_and_its_log_is_kept(tmp_path, capfd, fault):
    """No size in the profile fits the shape, which the builder finds only after parsing."""
    operation = {"parsing": "NoSuchOperation(x)", "building": "Reshape(x, shape)"}[fault]
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : 20]>
        graph (float[batch, 4] x) => (float[7, 4] y) <int64[2] shape = {{7, 4}}> {{ y = {operation} }}"""
    )
    onnx.save(model, graph := tmp_path / "decoder.onnx")
    log = tmp_path / "log"
    job = BuildJob("tensorrt-rtx", str(graph), str(tmp_path / "engine"), "", {"batch": (1, 1, 2)}, str(log))
    words = {"parsing": "NoSuchOperation", "building": "Error Code.*(?i:reshape)"}[fault]
    with pytest.raises(
        EngineError, match=f"builder failed on decoder.onnx: .*{words}.*The whole log is {log}"
    ):
        compile_in_child(job)
    assert re.search(f"^DEBUG: .*^ERROR: [^\n]*{words}", log.read_text(), re.MULTILINE | re.DOTALL)
    assert capfd.readouterr().out == ""


def test_the_real_runtimes_errors_are_quoted_and_never_printed(capfd):
    trt = import_tensorrt("tensorrt-rtx")
    for _ in range(2):
        assert trt.Runtime(trt_logger(trt)).deserialize_cuda_engine(b"not an engine" * 99) is None
        assert "deserializeCudaEngine: Error Code 1: Serialization" in runtime_errors()
        gc.collect()
    assert capfd.readouterr().out == ""


def test_a_crash_becomes_a_message_and_leaves_no_engine(tiny, tmp_path, monkeypatch):
    bundle, crasher = tiny("t5").bundle, tmp_path / "python"
    partial = tmp_path / "engines/tensorrt-rtx/any-rtx-gpu/verifier-encoder-fp32.partial"
    crasher.write_text(f"#!/bin/sh\necho half > {partial} && kill -SEGV $$\n")
    crasher.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(crasher))
    with pytest.raises(EngineError, match=r"crashed \(Segmentation fault"):
        build_engines(bundle, backend="tensorrt-rtx", engine_dir=tmp_path / "engines")
    assert not list(tmp_path.rglob("verifier*.[epj]*"))  # Only its log is left.
