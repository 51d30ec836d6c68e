"""Rows share a batch and the cache, without affecting each other."""

import copy
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blockdraft import BlockdraftError, Generator, Options
from blockdraft.bundle.program import Program
from blockdraft.engines.gpu.engine import GpuEngine
from blockdraft.engines.native.engine import NativeEngine
from blockdraft.engines.native.program import NativeGraph
from blockdraft.errors import InputError
from blockdraft.text.streaming import StreamDecoder
from tests.calls import at_pass
from tests.drafters import Scripted, full_ids, oracle
from tests.tiny import CORPUS, POSITIONS

pytestmark = pytest.mark.usefixtures("backend")

TEXTS = [text[:length] for length in (9, 30, 90) for text in CORPUS]


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("bart", eos_token_id=[2, *range(100, 110)], max_length=70, no_repeat_ngram_size=2)


@pytest.fixture(scope="module")
def answers(model):
    answers = [model.greedy(text) for text in TEXTS]
    assert len(set(map(len, answers))) > 3, "rows must finish at different times"
    return answers


def test_eight_rows_that_accept_0_to_7_tokens_equal_their_solo_runs(model, answers):
    drafter = oracle(model, TEXTS, answers, lambda row, at: row)
    results = model.generator.generate(TEXTS[:8], Options(drafter=drafter, block_size=7, batch_size=8))
    assert len(drafter.batches[0]) == 8
    assert [full_ids(result) for result in results] == answers[:8]
    assert [result.verifier_passes for result in results] == [
        -(-len(answers[row]) // (row + 1)) for row in range(8)
    ]


@settings(max_examples=15)
@given(
    rows=st.lists(st.integers(0, len(TEXTS) - 1), max_size=12),
    batch_size=st.integers(1, 6),
    batch_tokens=st.integers(1, 300),
    block=st.none() | st.integers(1, 40),
)
def test_any_batching_keeps_results_order_and_budget(model, answers, rows, batch_size, batch_tokens, block):
    drafter = oracle(model, TEXTS, answers, lambda row, at: (row * at) % 11)
    options = Options(drafter=drafter, block_size=block, batch_size=batch_size, batch_tokens=batch_tokens)
    results = model.generator.generate([TEXTS[row] for row in rows], options)
    assert [full_ids(result) for result in results] == [answers[row] for row in rows]
    assert drafter.batches or not rows or block is None
    for lengths in drafter.batches:
        assert len(lengths) <= batch_size
        assert len(lengths) == 1 or len(lengths) * max(lengths) <= batch_tokens


def test_a_bad_input_fails_only_its_own_row(model, answers):
    first, long, blank, broken, other, last = model.generator.generate(
        [TEXTS[0], "word " * 400, " ", "caf\udce9", None, TEXTS[1]]
    )
    assert [full_ids(first), full_ids(last)] == answers[:2]
    assert f"limit of {POSITIONS}" in long.error
    assert "not valid Unicode" in broken.error
    assert "NoneType" in other.error
    assert long.finish_reason == "error"
    assert blank.text == " "
    assert blank.error is None


@pytest.mark.parametrize("family", ["bart", "mbart", "t5"])
def test_truncation_cuts_as_the_tokenizer_does_and_says_so(tiny, family):
    model, text = tiny(family), " ".join(CORPUS * 5)
    limit = model.generator.bundle.manifest.model.max_source_tokens
    languages = {"source_lang": model.tokenizer.src_lang, "target_lang": "fr_XX"} if family == "mbart" else {}
    options = Options(raw=True, truncate=True, max_new_tokens=2, **languages)
    expected = model.tokenizer(text, truncation=True, max_length=limit).input_ids
    assert model.generator.prompter.build(text, options).source_ids == expected
    assert f"limit of {limit}" in model.generator.generate(text, options)[0].warnings[0]


def test_a_token_without_an_embedding_fails_its_row(tiny):
    model = tiny("mbart50", config={"vocab_size": len(tiny("mbart50").tokenizer) - 1})  # as in bart-large-cnn
    [result] = model.generator.generate("A <mask> here", Options(raw=True, target_lang="fr_XX"))
    assert f"id {model.tokenizer.mask_token_id}" in result.error


def poison(engine, row):
    """Put values that are not finite into a row's cache."""
    if isinstance(engine, NativeEngine):  # Its cache is out of reach, so an encoder that overflows writes it.
        operations = copy.deepcopy(engine.encoder._operations)
        operations[0].arguments["scale"] = math.inf
        program = Program(engine.encoder.inputs, engine.encoder.outputs, operations)
        encoder = NativeGraph(program, engine.encoder._weights, engine.encoder._pool)
        width = encoder.outputs["encoder_states"].width
        encoder.program.encode(
            [row.cache], {"encoder_states": np.zeros((1, row.source.length, width), np.float32)}
        )
    elif isinstance(engine, GpuEngine):
        index = engine.rows.index(row)
        for name in [*engine._own, *engine._cross]:
            target = engine._cache(index + 1, engine._source_width)[name].rows(index, index + 1)
            pinned = engine._device.allocate_pinned(target.nbytes).view(target.dtype)
            pinned[:] = np.inf
            engine._device.upload(target, pinned)
    else:
        for array in row.cache.values():
            array[...] = np.inf


@pytest.mark.parametrize("row", [0, 2])
def test_a_row_that_overflows_fails_alone_and_leaves_nothing_behind(model, answers, row):
    generator, poisoned = model.generator, []

    def poison_once(sequence):
        poisoned.append(sequence)
        if len(poisoned) == row + 1:
            poison(generator.runtime.loop.verifier, sequence.row)
        return []

    results = generator.generate(TEXTS, Options(drafter=Scripted(poison_once), block_size=1, batch_size=3))
    assert ["not finite" in result.error for result in results if result.error] == [True]
    assert all(
        result.error or full_ids(result) == answer for result, answer in zip(results, answers, strict=True)
    )
    assert [full_ids(result) for result in generator.generate(TEXTS)] == answers


def test_whatever_a_callers_drafter_raises_reaches_that_caller(model, answers):
    def interrupt(sequence):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model.generator.generate(TEXTS, Options(drafter=Scripted(interrupt), batch_size=2))
    assert [full_ids(result) for result in model.generator.generate(TEXTS)] == answers


def test_streams_join_to_the_result_even_when_interleaved_or_abandoned(model, answers):
    abandoned = model.generator.stream(TEXTS[-1])
    next(abandoned)
    streams = {row: model.generator.stream(TEXTS[row]) for row in range(6)}
    chunks = {row: [next(stream)] for row, stream in streams.items()}
    abandoned.close()
    for row, stream in streams.items():
        chunks[row] += stream
        result = chunks[row][-1].result
        assert full_ids(result) == answers[row]
        assert "".join(chunk.text for chunk in chunks[row]) == result.text
        assert [token for chunk in chunks[row] for token in chunk.token_ids] == result.token_ids
        assert [chunk.finish_reason for chunk in chunks[row]][:-1] == [None] * (len(chunks[row]) - 1)


def test_a_stream_yields_text_before_its_end(model, answers):
    with at_pass(model.generator, 5) as (_, _, go_on):
        first = next(stream := model.generator.stream(TEXTS[0], Options(drafter="none", min_new_tokens=9)))
        assert first.text
        assert first.result is None
        go_on.set()
        assert [*stream][-1].result.text.startswith(first.text)


def test_a_stream_never_breaks_a_character(tiny):
    text = "né 🙂 漢字"
    ids = tiny("bart").tokenizer(text, add_special_tokens=False).input_ids
    assert len(ids) > len(text)
    # So few tokens are allowed that the loosest verification takes any of them: the drafter dictates.
    model = tiny("bart", suppress_tokens=[token for token in range(320) if token not in ids])
    dictate = Scripted(lambda sequence: ids[sequence.generated :])
    options = Options(
        drafter=dictate, block_size=len(ids), beta=16, tau=float("inf"), max_new_tokens=len(ids) + 1
    )
    assert "".join(chunk.text for chunk in model.generator.stream(text, options)).startswith(text)
    decoder = StreamDecoder(model.generator.tokenizer)
    assert [new for token in ids if (new := decoder.add([token]))] == ["n", "é", " 🙂", " 漢", "字"]


def test_a_stream_refuses_a_bad_input_at_once(model):
    with pytest.raises(InputError, match="--truncate"):
        model.generator.stream("word " * 400)


def test_a_closed_generator_says_so(model):
    with Generator.load(model.bundle) as generator:
        pass
    with pytest.raises(BlockdraftError, match="closed"):
        generator.generate("Hello.")
