"""What the runtime asks of TensorRT and CUDA, and how it chooses and refuses them, against the doubles."""

import gc
import logging
import re
import shutil
import sys
from pathlib import Path

import onnxruntime
import pytest

from blockdraft import Generator, Options
from blockdraft.engines.rows import Row, Source, Tree
from blockdraft.engines.tensorrt.build import build_engines
from blockdraft.errors import EngineError, OptionError
from blockdraft.export import attach_drafter, export_bundle
from tests.backends import simulated, simulated_provider
from tests.doubles.cuda import Machine
from tests.drafters import accepted_tokens, full_ids
from tests.engines.conftest import SMALL
from tests.tiny import CORPUS, save_checkpoint


@pytest.mark.parametrize(
    "function",
    [
        "cudaGetDeviceProperties",
        "cudaSetDevice",
        "cudaStreamCreateWithFlags",
        "cudaMalloc",
        "cudaMallocHost",
        "cudaMemsetAsync",
        "cudaMemcpyAsync",
        "cudaMemcpy2DAsync",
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
        generator.generate(CORPUS)
    assert not machine.leaks()


@pytest.mark.parametrize("function", ["deserialize_cuda_engine", "set_input_shape", "execute_async_v3"])
def test_a_failure_quotes_tensorrt_and_keeps_its_log_even_after_a_model_is_closed(
    cli, machine, built, function
):
    Generator.load(built, backend="tensorrt").close()
    gc.collect()
    machine.failing[function] = machine.calls[function] + 1
    done = cli("generate", built, "Hi", "--backend=tensorrt")
    assert done.stdout == ""
    quoted = re.search(
        rf'Error: .*"Error Code 1: {function} went wrong." \(the whole log is (.*?)\)', done.stderr
    )
    assert Path(quoted[1]).read_text().count("DEBUG: A runtime was made.") >= 2


@pytest.mark.parametrize("backend", ["tensorrt", "cuda"])
def test_another_gpu_can_be_chosen_and_the_callers_own_stays(cli, model, tmp_path, backend):
    with simulated(Machine("Second", index=1)) as machine, simulated_provider(machine):
        flags = ["--device-index=1", "--engine-dir", tmp_path]
        cli("build", model.bundle, *flags)
        assert cli("check", model.bundle, "--backend", backend, *flags).stdout.startswith(
            "2 of 2 inputs match"
        )
        assert not hasattr(machine.thread, "device")
        assert (
            "--device-index is 2. The visible GPUs are numbered 0 to 1"
            in cli("build", model.bundle, "--device-index=2").stderr
        )
    assert not machine.leaks()


def test_replicas_choose_no_gpu(cli, model):
    assert "Leave out --device-index" in cli("serve", model.bundle, "--replicas=2", "--device-index=1").stderr


def test_freed_pinned_memory_is_never_touched(machine, built):
    with Generator.load(built, backend="tensorrt") as generator:
        verifier = generator.runtime.loop.verifier
        verifier.encode([row := Row(Source.of_ids([5]))])
    with pytest.raises(EngineError, match="closed"):
        verifier.score({row: Tree.chain([0])})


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
    engine = next(built.glob("engines/tensorrt/*/verifier-decoder*.engine"))
    whole = engine.read_bytes()
    for content, cause in ((whole[:50], f"50 bytes instead of {len(whole)}"), (whole[::-1], "checksum")):
        engine.write_bytes(content)
        assert cause in refusal(built)
    assert build_engines(built, backend="tensorrt", **SMALL) == [engine]
    bundle = export_bundle(
        save_checkpoint(tmp_path / "new", "t5", seed=1), built, drafter="none", overwrite=True
    )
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


def test_the_cuda_backend_decodes_on_device_buffers(cuda_provider, trained, model):
    with Generator.load(trained("step")[0], backend="cuda") as generator:
        results = generator.generate(CORPUS, Options(block_size=4))
    assert list(map(full_ids, results)) == [model.greedy(text) for text in CORPUS]
    assert accepted_tokens(results)
    assert cuda_provider.machine.bus_bytes


def test_auto_takes_tensorrt_then_cuda_then_the_cpu_and_says_why(built, cuda_provider, caplog):
    caplog.set_level(logging.INFO)
    assert Generator.load(built).backend == "tensorrt"
    shutil.rmtree(built / "engines/tensorrt-rtx")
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
        assert done.exit_code == 1
        assert done.stdout == ""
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
