"""Beam search gives the ids and scores of `transformers`, whatever it is batched with."""

from functools import cache

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from blockdraft import Options
from blockdraft.errors import OptionError
from tests.backends import load
from tests.calls import at_pass, together
from tests.drafters import Scripted, full_ids
from tests.tiny import CORPUS

pytestmark = pytest.mark.usefixtures("backend")

EOS = [2, *range(100, 106)]  # so that hypotheses end at different times
RULES = {
    "plain": ("t5", {"max_length": 14}),
    "ends": ("bart", {"eos_token_id": EOS, "max_length": 24, "num_beams": 3, "length_penalty": 2.0}),
    "bart's": (
        "bart",
        {"eos_token_id": EOS, "max_length": 20, "min_length": 6, "no_repeat_ngram_size": 2}
        | {"forced_bos_token_id": 0, "forced_eos_token_id": 2, "early_stopping": True, "num_beams": 2},
    ),
    "penalty": ("bart", {"repetition_penalty": 1.4, "encoder_no_repeat_ngram_size": 2, "max_length": 12}),
    "bonus": ("t5", {"sequence_bias": [[[9], 6.0], [[9, 12], 9.0]], "max_length": 12}),
    "marian's": ("marian", {"renormalize_logits": True, "max_length": 12, "min_length": 5}),
}


@cache
def reference(model, text, **settings):
    """Each hypothesis's ids, with the final EOS, and its score."""
    inputs = model.tokenizer(text, return_tensors="pt")
    output = model.model.generate(**inputs, output_scores=True, return_dict_in_generate=True, **settings)
    rows = zip(output.sequences, (output.beam_indices >= 0).sum(1), output.sequences_scores, strict=True)
    return [
        (ids[1 : 1 + length].tolist(), pytest.approx(float(score), abs=1e-3, rel=1e-4))
        for ids, length, score in rows
    ]


def hypotheses(result):
    return [(full_ids(each), each.score) for each in result.hypotheses or [result]]


@pytest.mark.parametrize("rules", RULES)
@settings(max_examples=5, phases=[Phase.generate])
@given(
    beams=st.integers(2, 16),
    search=st.fixed_dictionaries(
        {},
        optional={
            "length_penalty": st.sampled_from([-1.0, 0.0, 0.6, 2.0]),
            "early_stopping": st.sampled_from([True, False, "never"]),
            "repetition_penalty": st.sampled_from([0.7, 1.0, 2.0]),
            "no_repeat_ngram_size": st.integers(0, 2),
        },
    ),
    speed=st.sampled_from([{}, {"block_size": 12}, {"drafter": "none", "batch_size": 1}]),
)
def test_every_hypothesis_and_score_is_that_of_transformers(tiny, rules, beams, search, speed):
    model = tiny(RULES[rules][0], **RULES[rules][1])
    options = Options(raw=True, num_beams=beams, num_hypotheses=beams, **search, **speed)
    for text, result in zip(CORPUS[:2], model.generator.generate(CORPUS[:2], options), strict=True):
        assert hypotheses(result) == reference(
            model, text, num_beams=beams, num_return_sequences=beams, **search
        )


def test_auto_takes_the_checkpoints_settings_and_the_default_stays_greedy(tiny):
    model, greedy_only = tiny("bart", **RULES["ends"][1]), tiny("t5", max_length=14)
    assert hypotheses(model.generator.generate(CORPUS[0], Options(num_beams="auto"))[0]) == reference(
        model, CORPUS[0]
    )
    assert full_ids(model.generator.generate(CORPUS[0])[0]) == model.greedy(CORPUS[0])
    [result] = greedy_only.generator.generate(CORPUS[0], Options(num_beams="auto", length_penalty=2))
    assert full_ids(result) == greedy_only.greedy(CORPUS[0])
    assert result.score is None


def test_a_stream_gives_what_all_hypotheses_agree_on_before_the_end(tiny):
    model = tiny("bart", **RULES["bart's"][1])
    options = Options(num_beams=2, num_hypotheses=2, min_new_tokens=40, max_new_tokens=40, logprobs=True)
    with at_pass(model.generator, 35) as (_, _, go_on):
        first = next(stream := model.generator.stream(CORPUS[0], options))
        go_on.set()
        *early, last = first, *stream
    agreed = [token for chunk in early for token in chunk.token_ids]
    assert agreed
    assert [each.token_ids[: len(agreed)] for each in last.result.hypotheses] == [agreed, agreed]
    assert [each.logprob for chunk in (*early, last) for each in chunk.logprobs] == last.result.token_logprobs


def test_drafting_flags_stay_valid_and_change_nothing_even_where_a_child_outscores_its_parent(tiny):
    model = tiny(RULES["bonus"][0], **RULES["bonus"][1])
    unused = Scripted(lambda sequence: [9] * 8)
    for speed in ({}, {"drafter": "copy", "block_size": 16}, {"drafter": unused, "block_size": 16}):
        [result] = model.generator.generate(CORPUS[0], Options(num_beams=4, **speed))
        assert hypotheses(result) == reference(model, CORPUS[0], num_beams=4)
    assert result.score > 0
    assert not unused.batches


def test_protected_spans_give_the_same_beams_with_a_block_size(tiny):
    text, generator = (
        "Parking is 🎉 <b>free</b> after six <i>o'clock.</i>",
        tiny("bart", max_length=12).generator,
    )
    plain, drafted = (
        generator.generate(text, Options(protect=True, num_beams=4, **speed))[0]
        for speed in ({"drafter": "none"}, {"block_size": 16})
    )
    assert plain.verifier_passes > 12  # It was decoded again, with bonuses for the stand-ins.
    assert hypotheses(drafted) == hypotheses(plain)


@pytest.mark.parametrize("kind", ["step", "block"])
def test_beams_share_a_batch_with_rows_that_are_drafted(tiny, trained, kind):
    model, generator = tiny("t5", calm=True, max_length=14), load(trained(kind)[0])
    texts, beams = ["The ferry", "to the island", "leaves at 7:45, and", "ferry to"], [3, 1, 2, 1]
    results, rows = together(generator, texts, [Options(num_beams=count, block_size=8) for count in beams])
    assert rows == 4
    for text, count, result in zip(texts, beams, results, strict=True):
        expected = reference(model, text, num_beams=count)[0][0] if count > 1 else model.greedy(text)
        assert full_ids(result) == expected
        assert any(result.drafted) == (count == 1)


def test_a_source_has_one_row_and_its_cache_stays_near_its_live_tokens(tiny, monkeypatch):
    generator, lengths = tiny("bart", max_length=70).generator, []
    verifier = generator.runtime.loop.verifier
    score = verifier.score
    monkeypatch.setattr(
        verifier, "score", lambda trees: lengths.append([r.length for r in trees]) or score(trees)
    )
    [result] = generator.generate(CORPUS[0], Options(num_beams=8, min_new_tokens=69))
    assert result.error is None
    assert {len(each) for each in lengths} == {1}
    assert max(lengths)[0] < 0.75 * 8 * 69


def test_beams_that_outgrow_a_gpus_cache_fail_alone_and_name_the_flag(tiny, monkeypatch):
    generator = tiny("t5", max_length=14).generator
    verifier = generator.runtime.loop.verifier
    keep = verifier.keep
    monkeypatch.setattr(
        verifier, "keep", lambda row, nodes: setattr(row, "max_length", 14) or keep(row, nodes)
    )
    (greedy, beams), _ = together(generator, CORPUS[:1] * 2, [Options(), Options(num_beams=16)])
    assert "--max-beams" in beams.error
    assert greedy.error is None


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"num_beams": 4, "beta": 2}, "beta"),
        ({"temperature": 1, "preset": "fast"}, "beta"),
        ({"num_beams": 4, "temperature": 1}, "num_beams"),
        ({"num_beams": 0}, "num_beams"),
        ({"num_beams": 33}, "num_beams"),
        ({"num_beams": 2, "num_hypotheses": 3}, "num_hypotheses"),
        ({"num_beams": 2, "early_stopping": "soon"}, "early_stopping"),
        ({"length_penalty": 2}, "length_penalty"),
        ({"top_k": 5}, "top_k"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": 1, "top_p": 1.5}, "top_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"bad_word": [" "]}, "bad_word"),
    ],
)
def test_what_has_no_meaning_is_refused(options, field):
    with pytest.raises(OptionError) as caught:
        Options(**options)
    assert caught.value.field == field
