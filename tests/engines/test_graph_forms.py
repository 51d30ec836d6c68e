"""When TensorRT fails on a graph, or computes it wrongly, there is a plainer one. These use the doubles."""

import re
import shlex
import shutil
from pathlib import Path

import msgspec
import numpy as np
import onnx
import onnxruntime
import pytest

from blockdraft import Generator, Options
from blockdraft.bundle.folder import Bundle
from blockdraft.calibration import CalibrationOptions, calibrate_bundle
from blockdraft.engines.gpu.limits import Limits
from blockdraft.engines.names import GRAPH_FORMS
from blockdraft.engines.tensorrt.build import BuildJob, build_engines, profile_for
from blockdraft.engines.tensorrt.compile import rewritten
from blockdraft.errors import EngineError
from tests.backends import simulated
from tests.doubles import tensorrt
from tests.drafters import full_ids
from tests.engines.conftest import SMALL
from tests.engines.test_probes import damage
from tests.tiny import CORPUS


@pytest.fixture
def halved(tiny):
    return tiny("t5", "fp32,fp16", calm=True, max_length=14)


def compile_only(monkeypatch, *forms):
    """The builder now fails on a decoder in any other form. Return the list of the jobs that it is given."""
    jobs = []

    def compile_in_child(job):
        jobs.append(job)
        if job.form not in forms and "decoder" in Path(job.graph).name:
            raise EngineError(f"It broke on {job.form}.")
        return tensorrt.compile_at_once(job)

    monkeypatch.setattr("blockdraft.engines.tensorrt.build.compile_in_child", compile_in_child)
    return jobs


@pytest.mark.parametrize("form", ["no-casts", "no-slice"])
def test_build_goes_on_to_a_plainer_graph_says_so_and_it_decodes(cli, machine, halved, bundle_copy, form):
    bundle = bundle_copy(halved.bundle)
    with pytest.MonkeyPatch.context() as patch:
        jobs, notice = (
            compile_only(patch, form),
            f"decoder-fp16.engine has the {form} graph: {GRAPH_FORMS[form]}",
        )
        done = cli("build", bundle, "--backend=tensorrt")
        assert "It broke on full. Trying the no-casts graph." in done.stderr
        assert notice in done.stderr
        assert "encoder-fp16.engine has" not in done.stderr
        jobs.clear()
        assert notice in cli("build", bundle, "--backend=tensorrt").stderr
        assert not jobs
    with Generator.load(bundle, backend="tensorrt") as generator:
        results = generator.generate(CORPUS, Options(block_size=4))
    assert list(map(full_ids, results)) == [halved.greedy(text) for text in CORPUS]
    assert "graph:" not in cli("build", bundle, "--backend=tensorrt", "--graphs=full").stderr


@pytest.mark.parametrize(("precision", "tried"), [("fp16", list(GRAPH_FORMS)), ("fp32", ["full"])])
def test_if_every_form_fails_the_last_failure_is_the_error(machine, halved, tmp_path, precision, tried):
    with pytest.MonkeyPatch.context() as patch:
        jobs = compile_only(patch)
        with pytest.raises(EngineError, match=f"It broke on {tried[-1]}.*`blockdraft report`"):
            build_engines(halved.bundle, backend="tensorrt", precision=precision, engine_dir=tmp_path)
    assert [job.form for job in jobs[1:]] == tried


def test_the_check_at_load_guards_each_form_and_gives_the_command_for_the_next(
    cli, machine, halved, bundle_copy, monkeypatch
):
    bundle, forms = bundle_copy(halved.bundle), []
    build_engines(bundle, backend="tensorrt", **SMALL)
    damage(monkeypatch, "best_ids", np.zeros_like)
    for _ in GRAPH_FORMS:
        record = msgspec.json.decode(next(bundle.glob("engines/*/*/verifier-decoder*.json")).read_bytes())
        assert record["limits"].items() >= SMALL.items()
        forms.append(record["form"])
        with pytest.raises(EngineError, match="wrong answers") as caught:
            Generator.load(bundle, backend="tensorrt")
        if command := re.search("`blockdraft (build .*?)`", str(caught.value)):
            assert cli(*shlex.split(command[1])).exit_code == 0
    assert forms == list(GRAPH_FORMS)
    assert command is None


def test_calibration_builds_the_form_that_was_chosen(machine, halved, bundle_copy, sources):
    bundle = bundle_copy(halved.bundle)
    build_engines(bundle, backend="tensorrt", graphs="no-slice")
    with pytest.MonkeyPatch.context() as patch:
        jobs = compile_only(patch, *GRAPH_FORMS)
        options = CalibrationOptions(backend="tensorrt", minutes=0.005, checkpoint=str(halved.checkpoint))
        calibrate_bundle(bundle, sources, options=options)
    assert {job.form for job in jobs if "fp16" in Path(job.engine).name} == {"no-casts", "no-slice"}


@pytest.mark.parametrize(
    ("backend", "version", "expected"),
    [("tensorrt", "11.3.0.99", True), ("tensorrt", "11.2.1", False), ("tensorrt-rtx", "11.4", False)],
)
def test_attention_is_cast_only_where_it_stays_fused(machine, halved, tmp_path, backend, version, expected):
    with simulated(machine, version), pytest.MonkeyPatch.context() as patch:
        jobs = compile_only(patch, "full")
        build_engines(halved.bundle, backend=backend, engine_dir=tmp_path)
    assert {job.fp32_attention for job in jobs} == {expected}


def decoder_job(bundle, **settings):
    bundle = Bundle.open(bundle)
    axes = Limits.of(bundle.manifest, **SMALL).axes(bundle.manifest, "verifier")
    graph = bundle.folder / bundle.manifest.precisions["fp16"].decoder.name
    return BuildJob("tensorrt", str(graph), "", "", profile_for(axes), "", **settings), axes


@pytest.mark.parametrize("family", ["t5", "bart"])
@pytest.mark.parametrize("form", GRAPH_FORMS)
def test_every_form_computes_what_the_exported_graph_does(tiny, tmp_path, family, form):
    bundle = shutil.copytree(tiny(family, "fp32,fp16").bundle, tmp_path / "bundle")
    job, axes = decoder_job(bundle, form=form, fp32_attention=True)
    model, (inputs, _) = rewritten(job)
    onnx.save(model, bundle / "rewritten.onnx")
    rng, sizes = np.random.default_rng(0), axes | {"batch": 1, "source": 5, "block": 3, "window": 7}
    feed = {name: rng.random(tensor.sized(sizes)).astype(tensor.dtype) for name, tensor in inputs.items()}
    mask = np.tri(3, feed["attention_mask"].shape[2], 2, bool)[None]
    feed |= {"attention_mask": mask, "tokens": np.array([[5, 6, 7]]), "position_ids": np.array([[2, 3, 4]])}
    feed |= {"positions": np.array([2]), "source_lengths": np.array([5])}
    [actual] = onnxruntime.InferenceSession(bundle / "rewritten.onnx").run(["logits"], feed)
    feed["attention_mask"] = mask[..., :7]
    [expected] = onnxruntime.InferenceSession(job.graph).run(["logits"], feed)
    np.testing.assert_allclose(actual, expected, atol=0.02 * expected.std())
    slices = [node for node in model.graph.node if node.op_type == "Slice" and ".updated" in node.input[0]]
    assert bool(slices) == (form != "no-slice")


@pytest.mark.parametrize("fp32_attention", [True, False])
def test_products_are_cast_to_fp32_and_attention_is_cast_whole_or_not_at_all(halved, fp32_attention):
    model, _ = rewritten(decoder_job(halved.bundle, fp32_attention=fp32_attention)[0])
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    producers = {name: node for node in graph.node for name in node.output}

    def product_types(op_type):
        return {types[node.output[0]] for node in graph.node if node.op_type == op_type}

    assert product_types("Gemm") == {onnx.TensorProto.FLOAT}
    assert product_types("MatMul") == {onnx.TensorProto.FLOAT if fp32_attention else onnx.TensorProto.FLOAT16}
    chains = []
    for node in (node for node in graph.node if node.op_type == "MatMul"):
        chain = [node.op_type]
        while len(chain) < 4 and (node := producers.get(node.input[0])):
            chain.append(node.op_type)
        chains.append(chain)
    whole = chains.count(["MatMul", "Softmax", "Add", "MatMul"])
    assert whole == (len(chains) / 2 if fp32_attention else 0)
