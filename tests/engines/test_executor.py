"""What the runtime asks of TensorRT and CUDA, and how it chooses and refuses them, against the doubles."""

import gc
import logging
import shutil
import sys

import onnxruntime
import pytest

from blockdraft import Generator, Options
from blockdraft.engines.tensorrt.build import build_engines
from blockdraft.errors import EngineError, OptionError
from blockdraft.export import attach_drafter, export_bundle
from tests.backends import simulated
from tests.doubles.cuda import Machine
from tests.doubles.onnx_runtime import CudaSession
from tests.drafters import accepted_tokens, full_ids
from tests.tiny import CORPUS, save_checkpoint

SMALL = {"max_batch_size": 2, "max_source_tokens": 128, "max_block_size": 15}


@pytest.fixture
def machine():
    with simulated(Machine()) as machine:
        yield machine
    gc.collect()
    assert not machine.leaks()


@pytest.fixture
def model(tiny):
    return tiny("t5", calm=True, max_length=14)


@pytest.fixture
def built(machine, trained, bundle_copy):
    bundle = bundle_copy(trained("step")[0])
    build_engines(bundle, backend="tensorrt", **SMALL)
    return bundle


def measure(machine, work):
    calls, bus_bytes = machine.calls.copy(), machine.bus_bytes
    return work(), machine.calls - calls, machine.bus_bytes - bus_bytes


def test_100_lengths_allocate_nothing_and_replay_graphs_and_keep_the_cache_on_the_device(machine, built):
    sources, options = (
        [[5 + index % 50 for index in range(length)] for length in range(1, 101)],
        Options(batch_size=1, drafter="copy", max_new_tokens=4),
    )
    with Generator.load(built, backend="tensorrt") as generator:
        results, calls, bus_bytes = measure(machine, lambda: generator.generate_from_ids(sources, options))
    passes = sum(result.verifier_passes for result in results)
    assert calls.keys() == {
        "cudaGraphLaunch",
        "cudaMemcpyAsync",
        "cudaMemcpy2DAsync",
        "cudaStreamSynchronize",
    }
    assert (calls["cudaStreamSynchronize"], calls["cudaGraphLaunch"]) == (passes, passes + 100)
    # The ids of a source, and for each of four nodes its token, position, bans, mask and 64 candidates.
    assert bus_bytes <= 100 * (128 + 2) * 8 + passes * (8 + 4 * (8 + 8 + 8 + 29 + 64 * 12))
    expected = Generator.load(built, backend="cpu").generate_from_ids(sources, options)
    assert list(map(full_ids, results)) == list(map(full_ids, expected))


def test_a_step_drafter_waits_once_for_a_whole_block(machine, built):
    options = Options(block_size=8)
    with Generator.load(built, backend="tensorrt") as generator:
        [result], calls, _ = measure(machine, lambda: generator.generate("The ferry to the", options))
    assert calls["cudaStreamSynchronize"] <= 2 * result.verifier_passes < calls["cudaGraphLaunch"] / 2
    assert (
        result.verifier_passes
        == Generator.load(built, backend="cpu").generate("The ferry to the", options)[0].verifier_passes
    )


def test_a_bounded_number_of_shapes_is_captured_and_the_rest_still_run(machine, built, model, monkeypatch):
    monkeypatch.setattr("blockdraft.runtime.model.device.WARM_SHAPES", 2)
    with Generator.load(built, backend="tensorrt") as generator:
        assert machine.calls["cudaGraphInstantiate"] == 4 * 2
        results, calls, _ = measure(machine, lambda: generator.generate(CORPUS, Options(batch_size=64)))
    assert calls["execute_async_v3"] > 0 == calls["create_execution_context"]
    assert list(map(full_ids, results)) == [model.greedy(text) for text in CORPUS]


@pytest.mark.parametrize(
    "function",
    [
        "cudaGetDeviceProperties",
        "cudaStreamCreateWithFlags",
        "cudaMalloc",
        "cudaMallocHost",
        "cudaMemsetAsync",
        "cudaMemcpyAsync",
        "cudaMemcpy2DAsync",
        "cudaStreamBeginCapture",
        "cudaGraphInstantiate",
        "cudaGraphLaunch",
        "deserialize_cuda_engine",
        "create_execution_context",
        "set_input_shape",
        "set_tensor_address",
        "execute_async_v3",
    ],
)
def test_any_failed_call_becomes_a_message_and_leaks_nothing(machine, built, function):
    machine.failing[function] = machine.calls[function] + (1 if "Stream" in function else 2)
    with pytest.raises(EngineError), Generator.load(built, backend="tensorrt") as generator:
        generator.generate("The ferry")
    assert not machine.leaks()


def test_limits_are_named_with_the_flag_that_raises_them(machine, built):
    with Generator.load(built, backend="tensorrt") as generator:
        assert "these engines' limit of 128" in generator.generate(" ".join(CORPUS))[0].error
        assert generator.generate(" ".join(CORPUS), Options(truncate=True))[0].error is None
        with pytest.raises(OptionError, match="build --max-block-size 16"):
            generator.generate("a", Options(block_size=16))
        with pytest.raises(OptionError, match="build --max-new-tokens 14"):
            generator.generate("a", Options(max_new_tokens=14))


def test_an_unchanged_build_is_skipped_and_only_what_changed_is_built(machine, built, trained):
    assert build_engines(built, backend="tensorrt", **SMALL) == []
    attach_drafter(built, trained("block")[0])
    assert [path.name[:7] for path in build_engines(built, backend="tensorrt", **SMALL)] == ["drafter"] * 2
    assert len(build_engines(built, backend="tensorrt")) == 4


def refusal(bundle, **settings):
    with pytest.raises(EngineError, match=f"Run: blockdraft build {bundle} --backend tensorrt") as caught:
        Generator.load(bundle, backend="tensorrt", **settings)
    return str(caught.value)


def test_an_engine_for_another_gpu_or_version_names_both(machine, built):
    with simulated(Machine("Other 2")):
        assert "for Other 2 (SM 9.0), only for simulated-1-sm-9-0" in refusal(built)
    with simulated(machine, version="10.16.1"):
        assert "with tensorrt 11.4.0, and this is 10.16.1" in refusal(built)
    with simulated(machine, version="10.9.0"), pytest.raises(EngineError, match="too old"):
        Generator.load(built, backend="tensorrt")


def test_a_damaged_or_outdated_engine_is_refused_and_a_build_fixes_it(machine, built, tmp_path):
    engine = next(built.glob("engines/*/*/verifier-decoder*.engine"))
    whole = engine.read_bytes()
    for content, cause in ((whole[:50], f"50 bytes instead of {len(whole)}"), (whole[::-1], "checksum")):
        engine.write_bytes(content)
        assert cause in refusal(built)
    assert build_engines(built, backend="tensorrt", **SMALL) == [engine]
    bundle = export_bundle(save_checkpoint(tmp_path / "new", "t5", seed=1), built, drafter="none")
    assert f", and this is {bundle.manifest.precisions['fp32'].encoder.xxh3}" in refusal(built)


def test_an_engine_dir_serves_two_kinds_of_gpu_and_leaves_the_bundle_alone(cli, model, tmp_path):
    before, flags = set(model.bundle.iterdir()), ["--engine-dir", tmp_path / "engines"]
    for name in ("One", "Two"):
        with simulated(Machine(name)):
            assert "Using fp32, since" in cli("build", model.bundle, *flags).stderr
    for name in ("One", "Two"):
        with simulated(Machine(name)):
            done = cli("check", model.bundle, *flags)
            assert f"Using the tensorrt backend in fp32 on {name}" in done.stderr
            assert done.stdout.startswith("2 of 2 inputs match")
            assert "--engine-dir" in refusal(model.bundle, engine_dir=tmp_path / "elsewhere")
    assert set(model.bundle.iterdir()) == before


@pytest.fixture
def cuda_provider(machine, monkeypatch):
    session = type("Session", (CudaSession,), {"machine": machine})
    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr("blockdraft.runtime.model.device.WARM_SHAPES", 2)
    return session


def test_the_cuda_backend_decodes_on_device_buffers(cuda_provider, trained, model):
    with Generator.load(trained("step")[0], backend="cuda") as generator:
        results = generator.generate(CORPUS, Options(block_size=4))
    assert list(map(full_ids, results)) == [model.greedy(text) for text in CORPUS]
    assert accepted_tokens(results)
    assert cuda_provider.machine.bus_bytes


def test_auto_takes_tensorrt_then_cuda_then_the_cpu_and_says_why(built, cuda_provider, caplog):
    caplog.set_level(logging.INFO)
    assert Generator.load(built).backend == "tensorrt"
    next(built.glob("engines/*/*/*.engine")).unlink()
    assert Generator.load(built).backend == "cuda"
    assert "Not using tensorrt: There is no" in caplog.text
    shutil.rmtree(built / "engines")
    cuda_provider.starts = False
    assert Generator.load(built).backend == "cpu"
    assert "Using the cpu backend in fp32" in caplog.text
    with pytest.raises(EngineError, match="could not start its CUDA provider"):
        Generator.load(built, backend="cuda")


def test_a_gpu_backend_that_is_asked_for_never_falls_back_to_the_cpu(cli, model, machine, monkeypatch):
    def message(backend):
        done = cli("generate", model.bundle, "Hello.", "--backend", backend)
        assert (done.exit_code, done.stdout) == (1, "")
        return done.stderr

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    assert "has no CUDA provider" in message("cuda")
    machine.failing["cudaGetDeviceCount"] = 1
    assert "no usable GPU" in message("tensorrt")
    with monkeypatch.context() as patch:  # undone before the doubles are taken away
        for module in ("cuda.bindings.runtime", "tensorrt_rtx"):
            patch.setitem(sys.modules, module, None)
        assert "CUDA cannot be loaded" in message("tensorrt")
        assert "pip install 'blockdraft[tensorrt-rtx]'" in message("tensorrt-rtx")
