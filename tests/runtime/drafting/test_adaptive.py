"""The adaptive block. Work is counted in tokens given to the verifier, never in seconds."""

import random
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockdraft import Generator, Options
from blockdraft.bundle.manifest import Costs
from blockdraft.runtime.drafting.acceptance import AcceptanceStats
from blockdraft.runtime.drafting.base import Proposer
from blockdraft.runtime.drafting.draft import Draft
from tests.drafters import full_ids, oracle
from tests.tiny import CORPUS

LENGTH = {"min_new_tokens": 100, "max_new_tokens": 100}


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("t5", **LENGTH)


@pytest.fixture(scope="module")
def answers(model):
    return [model.greedy(text) for text in CORPUS]


@contextmanager
def watched(bundle):
    """A generator with no history, and the widths of its passes."""
    with Generator.load(bundle, threads=1) as generator:
        widths, score = [], generator.runtime.loop.verifier.score
        generator.runtime.loop.verifier.score = lambda trees: (
            widths.append(max(len(tree.tokens) for tree in trees.values())) or score(trees)
        )
        yield generator, widths


def test_an_always_wrong_drafter_is_backed_off_and_costs_almost_nothing(model, answers):
    wrong = oracle(model, CORPUS, answers, lambda row, generated: 0)
    with watched(model.bundle) as (generator, widths):
        results = generator.generate(CORPUS, Options(drafter=wrong, batch_size=1))
        price = sum(generator.runtime.planner.costs.prices(1).passes[width - 1] for width in widths)
    assert list(map(full_ids, results)) == answers
    assert len(widths) < price < 1.02 * len(widths)
    assert len(wrong.batches) < 0.12 * len(widths)


def test_a_drafter_that_improves_is_trusted_again(model, answers):
    drafter = oracle(model, CORPUS, answers, lambda row, generated: 1000 * (row >= 2))
    with watched(model.bundle) as (generator, _):
        passes = [
            result.verifier_passes
            for result in generator.generate(CORPUS, Options(drafter=drafter, batch_size=1))
        ]
    assert passes[:2] == [100, 100]
    assert passes[-1] <= 8


def test_drafts_shrink_as_the_batch_fills(model, answers):
    def mean_width(rows):
        rng = random.Random(0)
        partly = oracle(model, CORPUS, answers, lambda row, generated: int(rng.expovariate(0.35)))
        with watched(model.bundle) as (generator, widths):
            results = generator.generate(
                (CORPUS * 13)[: max(rows, 5)], Options(drafter=partly, batch_size=rows)
            )
        assert list(map(full_ids, results[:5])) == answers
        return sum(widths) / len(widths)

    assert mean_width(1) > mean_width(8) + 1 > mean_width(64) + 1.5


def test_the_block_follows_the_measured_costs(model, answers):
    with watched(model.bundle) as (generator, widths):
        generator.use_costs(Costs([1], [1, 4, 5, 16], [[10, 10.1, 90, 200]], None))
        generator.generate(CORPUS[0], Options(drafter=oracle(model, CORPUS, answers)))
    assert set(widths) == {4}


def test_the_block_follows_the_drafters_confidence(model, answers):
    class Confident(Proposer):
        def draft(self, batch, limits, estimates):
            tokens = (answers[0][batch[0].generated :][:3] + [5] * 6)[: limits[0]]
            return [Draft(tokens, ([0.95] * 3 + [0.001] * 6)[: len(tokens)])]

    with watched(model.bundle) as (generator, widths):
        generator.generate(CORPUS[0], Options(drafter=Confident()))
    assert set(widths) == {4}


def test_auto_takes_the_better_of_copy_and_model_drafts_at_each_step(trained):
    with watched(trained("step")[0]) as (generator, _):
        options = {"min_new_tokens": 60, "max_new_tokens": 60}
        [plain] = generator.generate(CORPUS[0], Options(drafter="none", **options))

        def half_right(parity):
            def draft(batch, limits, estimates):
                start = batch[0].generated
                knows = start // 10 % 2 == parity
                return [
                    Draft(
                        plain.token_ids[start : start + 4] if knows else [5] * 4, [0.9 if knows else 0.2] * 4
                    )
                ]

            return draft

        generator.runtime.drafters["copy"].draft, generator.runtime.drafters["model"].draft = (
            half_right(0),
            half_right(1),
        )
        results = {
            name: generator.generate(CORPUS[0], Options(drafter=name, **options))[0]
            for name in ("auto", "copy", "model")
        }
    assert all(result.token_ids == plain.token_ids for result in results.values())
    assert results["auto"].verifier_passes == 12
    assert min(results["copy"].verifier_passes, results["model"].verifier_passes) > 24


def test_auto_looks_ahead_only_where_a_second_token_is_cheap(model, answers):
    def decode(drafter, second_token):
        with watched(model.bundle) as (generator, widths):
            generator.use_costs(Costs([1], [1, 2, 16], [[1, 1 + second_token, 99]], None))
            results = generator.generate(CORPUS, Options(drafter=drafter, batch_size=1))
        assert list(map(full_ids, results)) == answers
        return len(widths), widths.count(2)

    (passes, wide), (_, when_expensive), (copy_passes, _) = (
        decode("auto", 0),
        decode("auto", 0.9),
        decode("copy", 0),
    )
    assert passes < copy_passes
    assert when_expensive < 0.1 * passes < 0.9 * passes < wide


def test_a_relaxed_output_depends_on_neither_its_neighbours_nor_earlier_requests(trained):
    with watched(trained("step")[0]) as (generator, _):
        exact, alone, together = (
            [
                result.token_ids
                for result in generator.generate(
                    CORPUS * 2, Options(beta=beta, tau=9, batch_size=rows, max_new_tokens=40)
                )
            ]
            for beta, rows in ((1, 8), (9, 1), (9, 10))
        )
    assert exact != alone == together == alone[:5] * 2


@given(stated=st.floats(0.2, 0.9), true=st.floats(0.1, 0.9), rng=st.integers(0, 99).map(random.Random))
def test_acceptance_stats_learn_the_true_probability(stated, true, rng):
    stats, estimates = AcceptanceStats(), []
    for _ in range(1500):
        stats.observe(Draft([1], [stated]), [int(rng.random() < true)])
        estimates.append(stats.prob(stated))
    assert sum(estimates[500:]) / 1000 == pytest.approx(true, abs=0.07)
