"""The verifier as its own drafter, on its own cache."""

import os
import threading
from pathlib import Path
from unittest.mock import Mock

import pytest

from blockdraft import Generator, Options
from blockdraft.engines.native.program import NativeGraph
from blockdraft.errors import OptionError
from blockdraft.runtime.drafting.draft import Draft
from tests.calls import at_pass, results_of, submitted
from tests.drafters import full_ids, tokens_per_pass
from tests.servers import eventually
from tests.tiny import CORPUS

LENGTH = {"min_new_tokens": 30, "max_new_tokens": 30}


@pytest.mark.parametrize("family", ["t5", "bart"])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_its_drafts_are_often_right_and_leave_no_trace_in_the_verifiers_scores(tiny, family, batch_size):
    model = tiny(family)
    drafted, plain = (
        model.generator.generate(
            CORPUS, Options(drafter=drafter, block_size=6, batch_size=batch_size, logprobs=True, **LENGTH)
        )
        for drafter in ("int4", "none")
    )
    assert list(map(full_ids, drafted)) == [model.greedy(text, **LENGTH) for text in CORPUS]
    assert [result.token_logprobs for result in drafted] == [result.token_logprobs for result in plain]
    assert tokens_per_pass(drafted) > 2  # Random weights suffer far more from rounding than trained ones do.


@pytest.mark.real
@pytest.mark.large
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_real_model_accepts_nearly_all_of_its_drafts_and_screens_its_head(published, precision):
    model = published("google-t5/t5-small", task="translation_en_to_de", precision="fp32,int8")
    texts = (Path(__file__).parents[3] / "examples/sentences.txt").read_text().splitlines()[:40]
    with Generator.load(model.bundle, precision=precision) as generator:
        drafted, plain = (
            generator.generate(texts, Options(raw=True, drafter=name, block_size=1))
            for name in ("int4", "none")
        )
        assert generator.runtime.loop.verifier.decoder.program.is_screening == (precision == "fp32")
    assert list(map(full_ids, drafted)) == list(map(full_ids, plain))
    assert tokens_per_pass(drafted) > 1.85  # A pass adds at most 2, and an output's last may add only 1.


def test_auto_packs_its_weights_only_where_it_pays(tiny, monkeypatch):
    def decode(**settings):
        with Generator.load(tiny("t5").bundle, threads=1) as generator:
            results = generator.generate(CORPUS, Options(**{"batch_size": 1} | LENGTH | settings))
            return 4 in generator.runtime.loop.verifier.decoder.quantised, tokens_per_pass(results)

    assert not decode()[0]  # a model this small runs no faster in 4 bits
    monkeypatch.setattr("blockdraft.engines.native.costs._RUN_OVERHEAD_BYTES", 0)
    is_packed, tokens = decode()
    assert is_packed
    assert tokens > 2
    for settings in ({"num_beams": 2}, {"temperature": 1}, {"beta": 2}, {"block_size": 4}):
        assert not decode(**settings)[0]


def test_auto_stops_asking_it_once_a_cheap_drafter_is_right_again(tiny, monkeypatch):
    monkeypatch.setattr("blockdraft.engines.native.costs._RUN_OVERHEAD_BYTES", 0)
    generator, runs = Generator.load(tiny("t5").bundle, threads=1), []
    run = generator.runtime.drafters["int4"].decoder.grow
    generator.runtime.drafters["int4"].decoder.grow = lambda *arguments: runs.append(1) or run(*arguments)

    def count_runs(repeats):
        runs.clear()
        generator.generate([CORPUS[0]] * repeats, Options(batch_size=1, **LENGTH))
        return len(runs)

    assert count_runs(10) > 30
    answer = tiny("t5").greedy(CORPUS[0], **LENGTH)
    generator.runtime.drafters["copy"].draft = lambda batch, limits, estimates: [
        Draft(tokens := answer[batch[0].generated :][: limits[0]], [0.95] * len(tokens))
    ]
    count_runs(10)
    assert count_runs(3) == 0


def test_it_is_refused_where_it_cannot_run(tiny):
    with pytest.raises(OptionError, match="runs on the fused CPU engine"):
        Generator.load(tiny("t5").bundle, backend="onnxruntime").generate("a", Options(drafter="int4"))


def test_calls_of_two_length_classes_each_draft_on_their_own_cache(tiny):
    model, texts = tiny("t5"), [" ".join(CORPUS * 2)[:450], CORPUS[0]]
    generator, options = model.generator, Options(drafter="int4", block_size=6, **LENGTH)
    with at_pass(generator, 1) as (sizes, arrived, go_on), submitted(generator, texts[:1], options) as long:
        assert arrived.wait(60)
        with submitted(generator, texts[1:], options) as short:
            go_on.set()
            results = results_of(long) + results_of(short)
    assert sizes[1] == 2
    assert list(map(full_ids, results)) == [model.greedy(text, **LENGTH) for text in texts]
    assert min(tokens_per_pass([result]) for result in results) > 2


def test_int8_is_still_a_name_for_it(tiny):
    old, new = (
        tiny("t5").generator.generate(CORPUS, Options(drafter=name, block_size=4))
        for name in ("int8", "int4")
    )
    assert [result.drafted for result in old] == [result.drafted for result in new]
    assert any(old[0].drafted)


def test_a_whole_draft_is_one_call_into_the_engine(tiny, monkeypatch):
    generator, calls = Generator.load(tiny("t5").bundle, threads=1), []
    decoder = generator.runtime.drafters["int4"].decoder
    grow = decoder.grow
    monkeypatch.setattr(decoder, "grow", lambda *arguments: calls.append(grow(*arguments)) or calls[-1])
    [result] = generator.generate(CORPUS[0], Options(raw=True, drafter="int4", block_size=6, **LENGTH))
    assert len(calls) <= result.verifier_passes
    assert calls[0][0].runs == 6


@pytest.fixture
def held_packer(tiny, monkeypatch):
    """Give a generator whose packer is held up, its decoder, and the event that lets it go on."""
    monkeypatch.setattr("blockdraft.engines.native.costs._RUN_OVERHEAD_BYTES", 0)
    monkeypatch.setattr("blockdraft.engines.native.int4._PACKED_AT_ONCE", 0)
    generator, go_on, parent = Generator.load(tiny("t5").bundle, threads=1), threading.Event(), os.getpid()
    build = NativeGraph._build
    monkeypatch.setattr(
        NativeGraph,
        "_build",
        lambda *arguments: (os.getpid() != parent or go_on.wait(60)) and build(*arguments),
    )
    [result] = generator.generate(CORPUS[0], Options(**LENGTH))
    assert full_ids(result) == tiny("t5").greedy(CORPUS[0], **LENGTH)
    assert "blockdraft-packer" in [thread.name for thread in threading.enumerate()]
    yield generator, generator.runtime.loop.verifier.decoder, go_on
    go_on.set()
    generator.close()


def test_requests_do_not_wait_for_packing_and_use_it_once_it_is_done(held_packer):
    generator, decoder, go_on = held_packer
    assert not decoder.quantised
    go_on.set()
    generator.runtime.prepare_drafters(Options())
    assert tokens_per_pass(generator.generate(CORPUS, Options(batch_size=1, **LENGTH))) > 2


def test_closing_ends_the_packer_without_finishing_its_work(held_packer):
    generator, decoder, go_on = held_packer
    (closer := threading.Thread(target=generator.close)).start()
    eventually(lambda: decoder.is_closed)
    go_on.set()
    closer.join()
    assert not decoder.quantised
    assert "blockdraft-packer" not in [thread.name for thread in threading.enumerate()]


def test_closing_on_the_packers_own_thread_does_not_deadlock(tiny, monkeypatch):
    """The garbage collector may close a generator on any thread, and the loop waits for this one."""
    monkeypatch.setattr("blockdraft.engines.native.costs._RUN_OVERHEAD_BYTES", 0)
    monkeypatch.setattr("blockdraft.engines.native.int4._PACKED_AT_ONCE", 0)
    generator = Generator.load(tiny("t5").bundle, threads=1)
    build, decoded, closed = NativeGraph._build, threading.Event(), threading.Event()

    def close_and_build(*arguments):
        decoded.wait(60)
        generator.close()
        closed.set()
        return build(*arguments)

    monkeypatch.setattr(NativeGraph, "_build", close_and_build)
    generator.generate(CORPUS[0], Options(**LENGTH))
    decoded.set()
    assert closed.wait(60)
    eventually(lambda: "blockdraft-packer" not in [thread.name for thread in threading.enumerate()])


def test_a_process_that_is_forked_during_packing_packs_for_itself(held_packer):
    generator, decoder, _ = held_packer
    if not (child := os.fork()):
        try:
            generator.runtime.prepare_drafters(Options())
        finally:
            os._exit(0 if decoder.quantised else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_without_the_memory_for_it_decoding_goes_on(tiny, monkeypatch, caplog):
    monkeypatch.setattr("blockdraft.engines.native.costs._RUN_OVERHEAD_BYTES", 0)
    generator = Generator.load(tiny("t5").bundle, threads=1)
    monkeypatch.setattr(NativeGraph, "_build", Mock(side_effect=MemoryError))
    [result] = generator.generate(CORPUS[0], Options(**LENGTH))
    assert full_ids(result) == tiny("t5").greedy(CORPUS[0], **LENGTH)
    assert caplog.text.count("without the 4-bit drafter") == 1
