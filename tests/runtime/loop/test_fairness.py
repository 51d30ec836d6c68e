"""No call holds every row, and no long source holds up a short one. Waiting is counted in passes."""

import threading
from collections import Counter
from contextlib import contextmanager

import pytest

from blockdraft import Generator, Options
from blockdraft.runtime.scheduler import MAX_WAIT_PASSES, SHORT_SOURCE_TOKENS
from tests import backends
from tests.calls import at_pass, results_of, submitted
from tests.tiny import CORPUS

LONG = " ".join(CORPUS * 2)[:450]


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("t5", max_length=14)


def ids(results):
    return [result.token_ids for result in results]


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("limit", [{"batch_size": 4}, {"batch_tokens": 70}], ids=str)
def test_a_call_that_fills_the_batch_gives_up_a_row_and_loses_nothing(model, limit):
    generator, length = backends.load(model.bundle), 4 * MAX_WAIT_PASSES
    hog = Options(drafter="none", min_new_tokens=length, max_new_tokens=length, **limit)
    texts, short = [CORPUS[0][:20]] * 8, Options(drafter="none", max_new_tokens=3, **limit)
    expected, progress = generator.generate(texts[0], hog) + generator.generate(CORPUS[1][:20], short), []
    with (
        at_pass(generator, 3) as (sizes, arrived, go_on),
        submitted(generator, texts, hog, streamed=True) as first,
    ):
        assert arrived.wait(60)
        with submitted(generator, [CORPUS[1][:20]], short) as second:
            report = second._call.on_progress
            second._call.on_progress = lambda request: progress.append(len(sizes)) or report(request)
            go_on.set()
            answered, hogged = results_of(second), results_of(first)
    assert 3 + MAX_WAIT_PASSES <= progress[0] <= 3 + MAX_WAIT_PASSES + 4
    assert max(sizes) == sizes[0] > 1
    assert ids(answered) == ids(expected[1:])
    assert ids(hogged) == ids(expected[:1]) * 8


def test_a_call_with_one_row_is_never_displaced(model):
    generator, options = (
        model.generator,
        Options(drafter="none", batch_size=1, min_new_tokens=50, max_new_tokens=50),
    )
    with (
        submitted(generator, CORPUS[:1], options) as first,
        submitted(generator, CORPUS[1:2], options) as second,
    ):
        results = results_of(first) + results_of(second)
    assert [result.verifier_passes for result in results] == [50, 50]


@contextmanager
def long_sources_held(engine):
    """Within this, the engine encodes no long source until the second event is set."""
    encoding, go_on, encode = threading.Event(), threading.Event(), engine.encode

    def held(rows):
        if rows[0].source.length > SHORT_SOURCE_TOKENS:
            encoding.set()
            assert go_on.wait(60)
        return encode(rows)

    engine.encode = held
    try:
        yield encoding, go_on
    finally:
        go_on.set()


@pytest.mark.parametrize("backend", ["cpu", "onnxruntime"])
@pytest.mark.parametrize("role", ["verifier", "drafter"])
def test_a_short_source_is_answered_while_a_long_one_is_being_encoded(trained, backend, role):
    options = Options(drafter="model", block_size=3, batch_size=1, batch_tokens=1)
    with Generator.load(trained("step")[0], backend=backend, threads=1) as generator:
        expected = generator.generate([LONG, CORPUS[0]], options)
        engine = generator.runtime.backend.engines[role]
        with long_sources_held(engine) as (encoding, go_on), submitted(generator, [LONG], options) as long:
            assert encoding.wait(60)
            short = generator.generate(CORPUS[0], options)
            assert not long.requests[0].verifier_passes
            go_on.set()
            results = results_of(long) + short
    assert ids(results) == ids(expected)
    assert [result.drafted for result in results] == [result.drafted for result in expected]


@pytest.mark.parametrize("backend", ["cpu", "onnxruntime"])
def test_a_short_source_joins_the_pass_of_a_long_one_that_fills_its_batch(model, backend):
    options = Options(drafter="none", batch_size=1, min_new_tokens=30, max_new_tokens=30)
    with Generator.load(model.bundle, backend=backend, threads=1) as generator:
        expected = generator.generate([LONG, CORPUS[0]], options)
        with at_pass(generator, 2) as (sizes, arrived, go_on), submitted(generator, [LONG], options) as long:
            assert arrived.wait(60)
            with submitted(generator, CORPUS[:1], options) as short:
                go_on.set()
                results = results_of(long) + results_of(short)
    assert sizes == [1] * 2 + [2] * 28 + [1] * 2
    assert ids(results) == ids(expected)


def test_many_long_rows_sit_out_some_passes_of_a_short_one(model):
    generator = Generator.load(model.bundle, threads=1)
    options = Options(drafter="none", min_new_tokens=20, max_new_tokens=20)
    expected = generator.generate([LONG, CORPUS[0]], options)
    with at_pass(generator, 1) as (sizes, arrived, go_on), submitted(generator, [LONG] * 8, options) as long:
        assert arrived.wait(60)
        with submitted(generator, CORPUS[:1], options) as short:
            go_on.set()
            results = results_of(long) + results_of(short)
    assert Counter(sizes) == {1: 16, 9: 4, 8: 16}
    assert ids(results) == ids(expected[:1] * 8 + expected[1:])


def test_the_long_sources_of_one_call_are_decoded_together(model):
    with Generator.load(model.bundle, threads=1) as generator:
        sizes = []
        generator.runtime.loop.on_step = sizes.append
        generator.generate([LONG] * 8, Options(drafter="none", min_new_tokens=5, max_new_tokens=5))
    assert sizes == [8] * 5


def test_a_short_request_is_not_starved_and_a_cancelled_call_frees_its_rows(model):
    generator = model.generator
    with at_pass(generator, 1) as (sizes, arrived, go_on), submitted(generator, CORPUS * 200) as long:
        assert arrived.wait(60)
        with submitted(generator, ["The ferry"]) as short:
            go_on.set()
            assert results_of(short)[0].error is None
        order = sorted(request.started_at for request in long.requests if request.started_at)
        assert sum(start < short.requests[0].started_at for start in order) <= sizes[0] + 1 == 9
    with at_pass(generator, 0) as (sizes, _, _):
        generator.generate("The ferry")
    assert sizes[-1] == 1
    assert not all(request.started_at for request in long.requests)


def test_the_first_sentence_of_a_stream_is_decoded_first(model):
    options, text = Options(split_sentences=True, batch_size=2), "Hi. " + "The ferry is late. " * 9
    with submitted(model.generator, [text], options, streamed=True) as submission:
        results_of(submission)
    starts = [request.started_at for request in submission.requests]
    assert len(starts) == 10
    assert starts == sorted(starts)
