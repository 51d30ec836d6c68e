"""CUDA graphs on each GPU backend, against the doubles: what is replayed, and how failures end."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from blockdraft import Generator, Options
from blockdraft.engines.tensorrt.build import build_engines
from tests.drafters import Recorded, accepted_tokens, full_ids
from tests.tiny import CORPUS

pytestmark = pytest.mark.usefixtures("cuda_provider")


def measure(machine, work):
    calls, bus_bytes = machine.calls.copy(), machine.bus_bytes
    machine.runs.clear()
    return work(), machine.calls - calls, machine.bus_bytes - bus_bytes


def ids(results):
    return list(map(full_ids, results))


def test_in_steady_state_a_pass_is_one_launch_and_one_wait_and_the_cache_stays_on_the_device(machine, built):
    sources = [[5 + index % 50 for index in range(length)] for length in range(1, 101)]
    options = Options(batch_size=1, drafter="copy", max_new_tokens=4)
    with Generator.load(built, backend="tensorrt") as generator:
        generator.generate_from_ids(sources * 2, options)
        results, calls, bus_bytes = measure(machine, lambda: generator.generate_from_ids(sources, options))
    passes = sum(result.verifier_passes for result in results)
    assert calls.keys() == {"cudaGraphLaunch", "cudaMemcpy2DAsync", "cudaSetDevice", "cudaStreamSynchronize"}
    assert calls["cudaStreamSynchronize"] == passes
    assert calls["cudaGraphLaunch"] == passes + 100
    assert (
        bus_bytes <= 100 * 1300 + passes * 6000
    )  # mostly source ids, and 64 candidates for each of four nodes
    assert ids(results) == ids(Generator.load(built, backend="cpu").generate_from_ids(sources, options))


def test_a_step_drafters_whole_draft_is_one_launch_and_one_wait(machine, built):
    options = Options(drafter="model", block_size=8)
    with Generator.load(built, backend="tensorrt") as generator:
        generator.generate(["The ferry to the"] * 2, replace(options, batch_size=1))
        [result], calls, _ = measure(machine, lambda: generator.generate("The ferry to the", options))
    assert calls["cudaStreamSynchronize"] == calls["cudaGraphLaunch"] - 2 <= 2 * result.verifier_passes
    assert machine.runs.keys() == {"replayed"}
    assert machine.runs["replayed"] > 8
    on_cpu = Generator.load(built, backend="cpu")
    chains = replace(options, drafter=Recorded(on_cpu.runtime.drafters["model"]))
    assert result.drafted == on_cpu.generate("The ferry to the", chains)[0].drafted


@pytest.mark.parametrize(
    ("backend", "search"),
    [("tensorrt", {"num_beams": 3}), ("tensorrt-rtx", {"temperature": 1, "seed": 0}), ("cuda", {})],
    ids=str,
)
def test_every_search_is_replayed_from_any_thread(machine, built, backend, search):
    options = Options(batch_size=2, block_size=4, **search)
    with Generator.load(built, backend=backend) as generator, ThreadPoolExecutor(1) as pool:
        for _ in range(3):
            generator.generate(CORPUS, options)
        results, _, _ = measure(machine, lambda: pool.submit(generator.generate, CORPUS, options).result())
    assert machine.runs["replayed"] >= 0.95 * machine.runs.total()
    assert ids(results) == ids(Generator.load(built, backend="cpu").generate(CORPUS, options))


def test_graphs_are_bounded_and_a_new_common_shape_replaces_an_old_one(machine, built, model, monkeypatch):
    monkeypatch.setattr("blockdraft.engines.gpu.graph_cache.MAX_GRAPHS", 2)
    texts, options = CORPUS[:1] * 2, Options(drafter="none", min_new_tokens=13)
    with Generator.load(built, backend="tensorrt") as generator:
        for _ in range(4):
            results, _, _ = measure(machine, lambda: generator.generate(texts, options))
            assert len(machine.graphs) == 2
    assert machine.runs["replayed"] >= 13
    assert ids(results) == [model.greedy(text, min_new_tokens=13) for text in texts]


@pytest.mark.parametrize(
    ("backend", "failure"),
    [
        ("tensorrt", "cudaStreamBeginCapture"),
        ("tensorrt", "cudaStreamEndCapture"),
        ("tensorrt", "cudaGraphInstantiate"),
        ("tensorrt", "create_execution_context"),
        ("tensorrt-rtx", "allocation"),
        ("cuda", "capture"),
        ("cuda", "placement"),
    ],
)
def test_a_capture_that_fails_costs_one_warning(
    machine, built, model, cuda_provider, backend, failure, caplog
):
    machine.can_capture, cuda_provider.places_all_nodes = failure != "allocation", failure != "placement"
    machine.failing[failure] = 5
    with Generator.load(built, backend=backend) as generator:
        assert ids(generator.generate(CORPUS * 3)) == [model.greedy(text) for text in CORPUS] * 3
    assert caplog.text.count("could not be captured") == 1


def test_rtx_keeps_its_kernels_between_starts_and_survives_a_bad_cache(machine, built, caplog):
    def compilations():
        before = machine.calls["compile_kernels"]
        with Generator.load(built, backend="tensorrt-rtx") as generator:
            generator.generate(CORPUS)
        return machine.calls["compile_kernels"] - before

    cold = compilations()
    assert cold > 4
    assert compilations() == 0
    for path in (caches := list(built.glob("engines/tensorrt-rtx/*/*.cache"))):
        path.write_text("damaged")
    assert compilations() == cold
    assert compilations() == 0
    caches[0].unlink()
    caches[0].mkdir()  # which cannot be written, even by root
    assert compilations() > 0
    assert caplog.text.count("Give a writable --engine-dir") == 1


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_fp16_attends_over_the_used_slots_and_decodes_as_on_the_cpu(machine, tiny, bundle_copy, family):
    bundle = bundle_copy(tiny(family, "fp32,fp16").bundle)
    options = Options(min_new_tokens=70, max_new_tokens=70, block_size=3)
    build_engines(bundle, backend="tensorrt", max_new_tokens=200)
    with Generator.load(bundle, backend="tensorrt") as generator:
        results = generator.generate(CORPUS[:2], options)
        assert {window for *_, window in generator.runtime.loop.verifier._decoder._shapes} - {1} == {64, 128}
    assert accepted_tokens(results)
    assert ids(results) == ids(
        Generator.load(bundle, backend="cpu", precision="fp16").generate(CORPUS[:2], options)
    )
