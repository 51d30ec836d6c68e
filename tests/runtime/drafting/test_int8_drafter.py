"""The verifier as its own drafter, on its own cache."""

import pytest

from blockdraft import Generator, Options
from blockdraft.errors import OptionError
from blockdraft.runtime.drafting.draft import Draft
from tests.calls import at_pass, results_of, submitted
from tests.drafters import full_ids, tokens_per_pass
from tests.tiny import CORPUS

LENGTH = {"min_new_tokens": 30, "max_new_tokens": 30}


@pytest.mark.parametrize("family", ["t5", "bart"])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_its_drafts_are_mostly_right_and_leave_no_trace_in_the_verifiers_scores(tiny, family, batch_size):
    model = tiny(family)
    drafted, plain = (
        model.generator.generate(
            CORPUS, Options(drafter=drafter, block_size=6, batch_size=batch_size, logprobs=True, **LENGTH)
        )
        for drafter in ("int8", "none")
    )
    assert list(map(full_ids, drafted)) == [model.greedy(text, **LENGTH) for text in CORPUS]
    assert [result.token_logprobs for result in drafted] == [result.token_logprobs for result in plain]
    assert tokens_per_pass(drafted) > 3.5


def test_auto_packs_its_weights_only_where_it_pays(tiny, monkeypatch):
    def decode(**settings):
        with Generator.load(tiny("t5").bundle, threads=1) as generator:
            results = generator.generate(CORPUS, Options(**{"batch_size": 1} | LENGTH | settings))
            return "quantised" in vars(generator.runtime.loop.verifier.decoder), tokens_per_pass(results)

    assert not decode()[0]  # a model this small runs no faster in INT8
    monkeypatch.setattr("blockdraft.engines.native.engine._RUN_OVERHEAD_BYTES", 0)
    is_packed, tokens = decode()
    assert is_packed
    assert tokens > 2
    for settings in ({"num_beams": 2}, {"temperature": 1}, {"beta": 2}, {"block_size": 4}):
        assert not decode(**settings)[0]


def test_auto_stops_asking_it_once_a_cheap_drafter_is_right_again(tiny, monkeypatch):
    monkeypatch.setattr("blockdraft.engines.native.engine._RUN_OVERHEAD_BYTES", 0)
    generator, runs = Generator.load(tiny("t5").bundle, threads=1), []
    run = generator.runtime.drafters["int8"].engine.run
    generator.runtime.drafters["int8"].engine.run = lambda *arguments: runs.append(1) or run(*arguments)

    def count_runs(repeats):
        runs.clear()
        generator.generate([CORPUS[0]] * repeats, Options(batch_size=1, **LENGTH))
        return len(runs)

    assert count_runs(10) > 100
    answer = tiny("t5").greedy(CORPUS[0], **LENGTH)
    generator.runtime.drafters["copy"].draft = lambda batch, limits, estimates: [
        Draft(tokens := answer[batch[0].generated :][: limits[0]], [0.95] * len(tokens))
    ]
    count_runs(10)
    assert count_runs(3) == 0


def test_it_is_refused_where_it_cannot_run(tiny):
    with pytest.raises(OptionError, match="fp32 on the fused CPU engine"):
        Generator.load(tiny("t5").bundle, backend="onnxruntime").generate("a", Options(drafter="int8"))


def test_calls_of_two_length_classes_each_draft_on_their_own_cache(tiny):
    model, texts = tiny("t5"), [" ".join(CORPUS * 2)[:450], CORPUS[0]]
    generator, options = model.generator, Options(drafter="int8", block_size=6, **LENGTH)
    with at_pass(generator, 1) as (sizes, arrived, go_on), submitted(generator, texts[:1], options) as long:
        assert arrived.wait(60)
        with submitted(generator, texts[1:], options) as short:
            go_on.set()
            results = results_of(long) + results_of(short)
    assert sizes[1] == 2
    assert list(map(full_ids, results)) == [model.greedy(text, **LENGTH) for text in texts]
    assert min(tokens_per_pass([result]) for result in results) > 2
