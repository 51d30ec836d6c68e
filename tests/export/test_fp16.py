"""Mixed-precision graphs, run on the CPU and under the TensorRT double."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers

from blockdraft import Generator, Options
from blockdraft.bundle.folder import Bundle
from blockdraft.calibration import CalibrationOptions, calibrate_bundle
from blockdraft.engines.rows import Source
from blockdraft.engines.tensorrt.build import build_engines
from blockdraft.export import export_bundle
from blockdraft.export.precision.ranges import highest_peak
from blockdraft.runtime.scoring import Scorer
from blockdraft.training import TrainingOptions, train_drafter
from tests.backends import simulated
from tests.doubles.cuda import Machine
from tests.drafters import Recorded, full_ids
from tests.tiny import CORPUS, save_checkpoint

SOURCE, TOKENS = list(range(5, 65)), list(range(60, 20, -1))


# The other families differ from these in their tokenizers, which precision does not touch.
@pytest.mark.parametrize("family", ["t5", "t5-1.1", "umt5", "bart", "marian-separate", "m2m100", "pegasus"])
def test_logits_stay_close_and_only_products_and_moves_are_fp16(tiny, family):
    model = tiny(family, "fp32,fp16")
    generator = Generator.load(model.bundle, backend="cpu", precision="fp16", threads=1)
    ids, scores, *_ = Scorer(generator).score(SOURCE, TOKENS)
    logits = model.logits(SOURCE, TOKENS)
    np.testing.assert_allclose(scores, np.take_along_axis(logits, ids, -1), atol=0.03 * abs(logits).max())
    graphs = Bundle.open(model.bundle).manifest.precisions["fp16"]
    for file in (graphs.encoder, graphs.decoder):
        onnx.checker.check_model(model.bundle / file.name, full_check=True)
        graph = onnx.shape_inference.infer_shapes(onnx.load(model.bundle / file.name)).graph
        halves = {
            value.name
            for value in graph.value_info
            if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
        }
        kinds = {node.op_type for node in graph.node if halves.intersection(node.output)}
        assert (
            {"Gemm", "MatMul"}
            <= kinds
            <= {"Gemm", "MatMul", "Cast", "Gather", "Relu", "Reshape", "Slice", "Split", "Transpose"}
        )


@pytest.mark.parametrize("part", [pytest.param("encoder", marks=pytest.mark.large), "decoder"])
def test_polygraphy_lint_passes(tiny, part):
    bundle = Bundle.open(tiny("t5-1.1", "fp32,fp16").bundle)
    graph = bundle.folder / getattr(bundle.manifest.precisions["fp16"], part).name
    command = [
        Path(sys.executable).with_name("polygraphy"),
        "check",
        "lint",
        graph,
        "--val-range=[0,0]",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "PASSED" in done.stdout


def scaled_model(folder, weight, factor):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(
        save_checkpoint(folder, "t5-1.1", max_length=9)
    )
    model.get_parameter(weight).data *= factor
    model.save_pretrained(folder)
    return model


def test_t5_may_overflow_in_its_residual_stream(tmp_path):
    model = scaled_model(tmp_path, "encoder.block.0.layer.1.DenseReluDense.wo.weight", 6e4)
    assert model.encoder(torch.tensor([SOURCE]), output_hidden_states=True).hidden_states[1].abs().max() > 1e5
    bundle = export_bundle(tmp_path, tmp_path / "bundle", precision="fp16")
    assert highest_peak(bundle, [(Source.of_ids(SOURCE), TOKENS)]).is_safe


@pytest.mark.parametrize(("factor", "cause"), [(4e4, "may overflow in FP16"), (1e6, "too large for FP16")])
def test_an_overflow_anywhere_else_refuses_the_export(cli, tmp_path, factor, cause):
    scaled_model(tmp_path, "decoder.block.1.layer.1.EncDecAttention.o.weight", factor)
    done = cli("export", tmp_path, "-o", tmp_path / "bundle", "--precision=fp16")
    assert cause in done.stderr
    assert "decoder.1" in done.stderr
    assert not (tmp_path / "bundle").exists()


@pytest.mark.parametrize(
    ("weight", "kept"),
    [
        ("1.EncDecAttention.q", {"decoder.1.cross.query", "decoder.1.cross.scores"}),
        ("1.EncDecAttention.v", {"cross.1.value", "decoder.1.cross.output", "cache"}),
    ],
)
def test_calibration_keeps_in_fp32_just_what_would_overflow(tmp_path, sources, weight, kept):
    scaled_model(tmp_path, f"decoder.block.1.layer.{weight}.weight", 4e4)
    bundle = export_bundle(tmp_path, tmp_path / "bundle").folder
    findings = calibrate_bundle(
        bundle, sources, options=CalibrationOptions(precision="fp16", minutes=0.02, threads=1)
    )
    assert set(findings.precisions[1].fp32_sites) == kept
    assert findings.precisions[1].token_agreement > 0.9
    again = export_bundle(tmp_path, bundle, precision="fp16")  # which the findings now make possible
    assert highest_peak(again, [(Source.of_ids(SOURCE), TOKENS)]).is_safe


def test_the_production_path_from_an_fp16_export(cli, tiny, bundle_copy, sources):
    model = tiny("t5", "fp16", calm=True, max_length=14)
    bundle = bundle_copy(model.bundle)
    assert len(list(bundle.glob("weights*"))) == 1
    train_drafter(bundle, sources, options=TrainingOptions(epochs=1, width=32, device="cpu", threads=1))
    with simulated(Machine()):
        build_engines(bundle, max_batch_size=2, max_source_tokens=128)
        with Generator.load(bundle) as generator:
            assert generator.backend == "tensorrt"
            assert generator.precision == "fp16"
            drafter = Recorded(generator.runtime.drafters["model"])
            [result] = generator.generate(CORPUS[0], Options(drafter=drafter, block_size=4))
            assert full_ids(result) == model.greedy(CORPUS[0])
            assert drafter.proposed_tokens > 0
        done = cli("check", bundle, "--backend=tensorrt", "--checkpoint", model.checkpoint)
    assert done.exit_code == 0, done.stdout
    assert done.stdout.startswith("No overflow")
