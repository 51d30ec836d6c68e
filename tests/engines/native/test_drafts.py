"""The engine grows the very trees that `DraftBuilder` grows a run at a time."""

import random

import pytest

from blockdraft import Generator, Options
from blockdraft.runtime.drafting.acceptance import FULL_TREE, AcceptanceEstimate, AcceptanceStats
from blockdraft.runtime.drafting.base import Proposer
from blockdraft.runtime.drafting.networks import StepDrafter
from tests.tiny import CORPUS


class Both(Proposer):
    """Asks two drafters with the same random limits and estimates, and keeps their drafts."""

    def __init__(self, *drafters):
        self.drafters, self.pairs, self.rng = drafters, [], random.Random(0)

    def encode(self, states):
        for drafter in self.drafters:
            drafter.encode(states)

    def draft(self, batch, limits, estimates):
        rng, stats = self.rng, AcceptanceStats()
        stats.odds_factor = rng.choice([0.3, 1, 5])
        learnt = [AcceptanceEstimate(stats, rng.random(), tree, rng.random() / 20) for tree in (False, True)]
        estimates = [rng.choice([None, FULL_TREE, *learnt]) for _ in batch]
        limits = [rng.randint(0, limit) for limit in limits]
        fused, stepped = (drafter.draft(batch, limits, estimates) for drafter in self.drafters)
        self.pairs += zip(fused, stepped, strict=True)
        return fused


@pytest.mark.parametrize("rules", [{}, {"no_repeat_ngram_size": 2, "min_new_tokens": 6}])
def test_trees_are_the_same_with_any_estimates_limits_and_rules(trained, rules):
    generator = Generator.load(trained("step", False)[0], threads=1)
    fused = generator.runtime.drafters["model"]
    both = Both(fused, StepDrafter(fused.engine, generator.bundle.manifest.drafter))
    generator.generate(CORPUS * 4, Options(raw=True, drafter=both, block_size=10, max_new_tokens=30, **rules))
    for actual, expected in both.pairs:
        assert vars(actual) == vars(expected)
    assert sum(not draft.is_chain for draft, _ in both.pairs) > 5


def test_a_trained_drafter_runs_in_int8_only_where_no_output_depends_on_it(trained):
    generator = Generator.load(trained("step", False)[0], threads=1)
    decoder = generator.runtime.drafters["model"].engine.decoder
    generator.generate(CORPUS, Options(raw=True, drafter="model", beta=2))
    [plain] = generator.generate(CORPUS[0], Options(raw=True, drafter="none"))
    assert not decoder.quantised
    [drafted] = generator.generate(CORPUS[0], Options(raw=True, drafter="model"))
    assert list(decoder.quantised) == [8]
    assert drafted.token_ids == plain.token_ids
    assert drafted.verifier_passes < plain.verifier_passes


def test_an_error_in_the_rules_leaves_the_rows_free(trained, monkeypatch):
    generator, options = Generator.load(trained("step", False)[0]), Options(raw=True, no_repeat_ngram_size=2)
    with monkeypatch.context() as patch:
        patch.setattr("blockdraft.runtime.drafting.builder.DraftBuilder.allowed", lambda *arguments: 1 / 0)
        assert "division by zero" in generator.generate(CORPUS[0], options)[0].error
    assert generator.generate(CORPUS[0], options)[0].error is None
