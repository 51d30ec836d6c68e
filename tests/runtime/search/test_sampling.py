"""Sampling has the distribution of `transformers`, and one text for one seed."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from blockdraft import Generator, Options
from blockdraft.runtime.search.sampling import gumbel_noise
from tests.drafters import accepted_tokens, full_ids, oracle
from tests.tiny import CORPUS

DRAWS = 2048


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("bart", max_length=70, no_repeat_ngram_size=2, eos_token_id=[2, *range(100, 110)])


def assert_drawn_from(counts, probs):
    """By chi-squared, with rare tokens pooled, within five standard deviations."""
    observed, expected = np.array([counts[token] for token in range(len(probs))]), probs * counts.total()
    assert not observed[probs == 0].any()
    is_rare = expected < 5
    observed, expected = (np.append(side[~is_rare], side[is_rare].sum()) for side in (observed, expected))
    freedom = len(expected) - 1
    assert freedom > 2
    assert ((observed - expected) ** 2 / np.maximum(expected, 1)).sum() < freedom + 5 * (2 * freedom) ** 0.5


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 6.0},
        {"temperature": 3.0, "top_k": 100},
        {"temperature": 8.0, "top_p": 0.95, "repetition_penalty": 3.0},
        {"temperature": 4.0, "top_k": 9, "top_p": 0.8},
    ],
)
def test_the_distribution_is_that_of_transformers(model, sampling):
    generator, counts = Generator.load(model.bundle, threads=1), Counter()
    for seed in range(0, DRAWS, 128):
        options = Options(
            seed=seed, num_hypotheses=128, max_new_tokens=1, batch_size=128, drafter="none", **sampling
        )
        counts.update(full_ids(each)[0] for each in generator.generate("Hi", options)[0].hypotheses)
    inputs, shown = (
        model.tokenizer("Hi", return_tensors="pt"),
        {"output_scores": True, "return_dict_in_generate": True},
    )
    output = model.model.generate(
        **inputs, do_sample=True, max_new_tokens=1, **{"top_k": 0} | sampling | shown
    )
    probs = output.scores[0][0].double().softmax(-1).numpy()
    assert_drawn_from(counts, probs)
    assert len(counts) > 64 or "top_k" in sampling  # more than the head's candidates
    with pytest.raises(AssertionError):
        assert_drawn_from(counts, torch.tensor(probs**3).div(sum(probs**3)).numpy())


def test_the_noise_is_fixed_and_independent_across_seeds_and_positions():
    noise = np.array([gumbel_noise(seed, at, np.arange(20_000)) for seed in (0, 1, -1) for at in (0, 1, 2)])
    assert abs(np.corrcoef(noise) - np.eye(9)).max() < 0.03
    assert (noise.mean(), noise.var()) == pytest.approx((np.euler_gamma, np.pi**2 / 6), rel=0.02)
    assert gumbel_noise(1, 2, np.array([77])) == noise[5, 77]


@settings(max_examples=5, phases=[Phase.generate])
@given(seed=st.integers(-5, 2**64 - 1), block=st.integers(2, 9), batch=st.integers(1, 5))
def test_one_seed_gives_one_text_whatever_is_drafted_or_batched(backend, model, seed, block, batch):
    def sampled(**options):
        options = Options(temperature=3, seed=seed, min_new_tokens=8, max_new_tokens=16, **options)
        return model.generator.generate(CORPUS[:3], options)

    answers = list(map(full_ids, sampled(drafter="none", batch_size=1)))
    drafter = oracle(model, CORPUS[:3], answers, lambda row, at: (0, 2, 99)[row])
    drafted = sampled(drafter=drafter, block_size=block, batch_size=batch)
    assert list(map(full_ids, drafted)) == list(map(full_ids, sampled())) == answers
    assert accepted_tokens(drafted)


def test_without_a_seed_texts_differ_and_a_narrow_setting_is_greedy(model):
    results = model.generator.generate([CORPUS[0]] * 3, Options(temperature=5, max_new_tokens=9))
    assert len({tuple(result.token_ids) for result in results}) > 1
    for options in (
        Options(temperature=5, top_k=1),
        Options(temperature=1, top_p=0),
        Options(temperature=1e-9),
    ):
        assert full_ids(model.generator.generate(CORPUS[0], options)[0]) == model.greedy(CORPUS[0])
