"""The checkpoint's generation rules hold at every drafted position."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockdraft import Options
from blockdraft.export.readers.rules import DEFAULT_MAX_NEW_TOKENS
from tests.drafters import Scripted, accepted_tokens, full_ids, oracle
from tests.tiny import CORPUS, POSITIONS

pytestmark = pytest.mark.usefixtures("backend")

EOS = 2  # in BART
LENGTH = {"max_length": 31}


def rule_sets(free):
    """Settings that each change the unconstrained answers, `free`."""
    common = [token for answer in free for token in answer[:3]]
    return {
        "forced": {"forced_bos_token_id": 0, "forced_eos_token_id": EOS},
        "no-repeat-1": {"no_repeat_ngram_size": 1},
        "penalty": {"repetition_penalty": 1.4},
        "reward": {"repetition_penalty": 0.7},
        "suppress": {"suppress_tokens": common},
        "suppress-first": {"begin_suppress_tokens": common},
        "suppress-after-bos": {"begin_suppress_tokens": list(range(4, 300)), "forced_bos_token_id": 0},
        "phrases": {"bad_words_ids": [[EOS], free[0][2:4], free[1][:3], [EOS, free[2][0]], [free[3][1]]]},
        "two-eos": {"eos_token_id": [EOS, free[0][4]]},
        "min-length": {"eos_token_id": [EOS, *common], "min_length": 9},
        "min-new-tokens": {"eos_token_id": [EOS, *common], "min_new_tokens": 9},
        "max-new-tokens": {"max_new_tokens": 7},
        "source-ngrams": {"encoder_no_repeat_ngram_size": 1},
    }


@pytest.fixture(scope="module")
def free(tiny):
    return [tiny("bart", **LENGTH).greedy(text) for text in CORPUS]


@pytest.mark.parametrize("name", rule_sets([[0] * 5] * 4))
def test_each_rule_acts_as_in_transformers(tiny, free, name):
    model = tiny("bart", **LENGTH, **rule_sets(free)[name])
    answers = [model.greedy(text) for text in CORPUS]
    assert answers != free, "the rule changes nothing, so this would prove nothing"
    accepted = 0
    # The last drafter proposes what the model would say without the rule.
    for drafter in ("none", oracle(model, CORPUS, answers), oracle(model, CORPUS, free)):
        results = model.generator.generate(CORPUS, Options(drafter=drafter, block_size=8))
        assert [full_ids(result) for result in results] == answers
        accepted += accepted_tokens(results)
    assert accepted


@pytest.mark.parametrize("size", [2, 3, 4])
def test_no_ngram_repeats_even_inside_one_block(tiny, size):
    few = {
        "suppress_tokens": list(range(314)),
        "max_length": 25,
    }  # six tokens are left, so repeats are common
    model = tiny("bart", **few, no_repeat_ngram_size=size)
    answers, repeating = (
        [variant.greedy(text) for text in CORPUS] for variant in (model, tiny("bart", **few))
    )
    assert answers != repeating
    results = model.generator.generate(
        CORPUS, Options(drafter=oracle(model, CORPUS, repeating), block_size=24)
    )
    assert accepted_tokens(results)
    assert [full_ids(result) for result in results] == answers


@given(
    text=st.sampled_from(CORPUS),
    minimum=st.integers(0, 20),
    extra=st.integers(0, 20),
    block=st.integers(1, 12),
    right=st.lists(st.integers(0, 12), min_size=1),
)
def test_all_rules_together_hold_for_any_lengths_and_drafts(tiny, text, minimum, extra, block, right):
    rules = {"forced_bos_token_id": 0, "forced_eos_token_id": EOS, "no_repeat_ngram_size": 2}
    model = tiny("bart", **rules, eos_token_id=[EOS, *range(100, 140)], repetition_penalty=1.2, min_length=15)
    lengths = {"min_new_tokens": minimum, "max_new_tokens": max(1, minimum + extra)}
    answer = model.greedy(text, **lengths)
    drafter = oracle(model, [text], [answer], lambda row, at: right[at % len(right)])
    [result] = model.generator.generate(text, Options(drafter=drafter, block_size=block, **lengths))
    assert full_ids(result) == answer
    assert result.drafted[0] == (right[0] > 0 and lengths["max_new_tokens"] > 1)


@pytest.mark.filterwarnings("ignore:Unfeasible length")
def test_a_limit_below_the_minimum_length_still_forces_eos(tiny):
    model = tiny("bart", min_length=56, max_length=142, forced_bos_token_id=0, forced_eos_token_id=EOS)
    [result] = model.generator.generate("Four words only here", Options(max_new_tokens=12))
    assert full_ids(result) == model.greedy("Four words only here", max_new_tokens=12)
    assert result.token_ids[0] == 0
    assert len(result.token_ids) == 11
    assert result.finish_reason == "length"


@pytest.mark.parametrize("slot", range(8))
def test_nothing_follows_an_eos_in_any_slot(tiny, slot):
    stop = tiny("bart", **LENGTH, no_repeat_ngram_size=1).greedy(CORPUS[0])[slot]
    model = tiny("bart", **LENGTH, no_repeat_ngram_size=1, eos_token_id=stop)
    beyond = tiny("bart", **LENGTH, no_repeat_ngram_size=1).greedy(CORPUS[0])  # right, were it not for EOS
    [result] = model.generator.generate(CORPUS[0], Options(drafter=Scripted(lambda _: beyond), block_size=8))
    assert result.token_ids == beyond[:slot]
    assert result.finish_reason == "stop"
    assert result.verifier_passes == 1


@pytest.mark.parametrize("slot", range(8))
def test_a_wrong_eos_in_any_slot_is_rejected(tiny, free, slot):
    drafter = Scripted(lambda sequence: [*free[0][sequence.generated :][:slot], EOS, 7, 7])
    [result] = tiny("bart", **LENGTH).generator.generate(CORPUS[0], Options(drafter=drafter, block_size=8))
    assert full_ids(result) == free[0]
    assert result.drafted[: slot + 1] == [True] * slot + [False]


def test_a_block_never_passes_the_limit(tiny, free):
    options = Options(drafter=Scripted(lambda _: free[0]), block_size=8, max_new_tokens=5)
    [result] = tiny("bart", **LENGTH).generator.generate(CORPUS[0], options)
    assert result.token_ids == free[0][:5]
    assert result.finish_reason == "length"
    assert result.verifier_passes == 1


def test_banned_drafts_are_refused_even_by_the_loosest_verification(tiny):
    pad = tiny("marian").tokenizer.pad_token_id
    rest = [
        token for token in range(tiny("marian").model.config.vocab_size) if token not in (pad, 10, 11, 12)
    ]
    model = tiny("marian", bad_words_ids=[[pad], [10, 11]], suppress_tokens=rest, max_length=20)
    loosest = {"beta": 16, "tau": float("inf"), "block_size": 4}

    def decode(draft):
        drafter = Scripted(lambda sequence: draft[sequence.generated % 2 :] + draft)
        return model.generator.generate(CORPUS[0], Options(raw=True, drafter=drafter, **loosest))[0].token_ids

    assert decode([10, 12])[:4] == [10, 12, 10, 12]  # allowed, so accepted
    assert pad not in decode([pad, pad])
    output = decode([10, 11])
    assert 10 in output
    assert (10, 11) not in pairwise(output)


def test_a_checkpoint_without_a_limit_gets_a_generous_one(tiny):
    [result] = tiny("t5", suppress_tokens=[1]).generator.generate(CORPUS[0])
    assert len(result.token_ids) == DEFAULT_MAX_NEW_TOKENS
    assert result.finish_reason == "length"


def test_drafts_stop_at_the_end_of_the_position_table(tiny):
    model = tiny("bart", suppress_tokens=[EOS])
    texts = CORPUS[:2]
    answers = [model.greedy(text, max_new_tokens=POSITIONS) for text in texts]
    # One row reaches the table's end while the other still drafts wide blocks, and is padded past it.
    drafter = oracle(
        model, texts, [[*answer, *[7] * 50] for answer in answers], lambda row, at: (49, 20)[row]
    )
    results = model.generator.generate(texts, Options(drafter=drafter, block_size=49, max_new_tokens=1000))
    assert [result.token_ids for result in results] == answers
    assert [result.verifier_passes for result in results] == [6, 13]
    assert all(
        result.finish_reason == "length" and f"last position, {POSITIONS}" in result.warnings[0]
        for result in results
    )
