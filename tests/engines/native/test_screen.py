"""The screened head gives the full head's candidates and logits."""

import numpy as np
import pytest

from blockdraft import Generator, Options
from blockdraft.engines.native import _kernels
from blockdraft.engines.rows import Head, Row, Source, Tree
from tests.drafters import full_ids
from tests.engines.native import heads
from tests.tiny import CORPUS

SEEDS = range(6)
every_set = pytest.mark.parametrize("instruction_set", _kernels.instruction_sets())


@every_set
@pytest.mark.parametrize("spoil", heads.SCREENED)
def test_it_is_exact_on_hostile_weights(spoil, instruction_set):
    lone, blocks = zip(
        *(heads.assert_screen_is_exact(spoil, seed, instruction_set) for seed in SEEDS), strict=True
    )
    assert all(lone)
    assert all(blocks) or spoil in (heads.outliers, heads.cancellation)


@every_set
@pytest.mark.parametrize("spoil", heads.UNSCREENABLE)
def test_where_it_cannot_pay_the_full_head_takes_over(spoil, instruction_set):
    blocks = [heads.assert_screen_is_exact(spoil, seed, instruction_set)[1] for seed in SEEDS]
    assert not all(blocks)


@every_set
@pytest.mark.parametrize("spoil", [heads.plain, heads.outliers])
def test_the_log_sum_exp_depends_on_neither_block_candidates_rules_nor_threads(spoil, instruction_set):
    case = heads.Case(spoil, 0, instruction_set)
    together = case.answers(case.program(screens=True), 20, sums=True)["log_sum_exp"]
    case.rules, program = {}, case.program(screens=True, threads=1)
    alone = [case.answers(program, 1, sums=True, tokens=slice(at, at + 1)) for at in range(heads.STATES)]
    assert program.is_screening
    np.testing.assert_array_equal(np.vstack([answers["log_sum_exp"] for answers in alone]), together)


def test_a_rows_log_sum_exp_does_not_depend_on_what_its_neighbours_ask_for(odd):
    verifier = Generator.load(odd("t5-1.1"), threads=1).runtime.backend.engines["verifier"]
    kinds = [Head(2, logprobs=True), Head(logprobs=True, logits=True), Head(1)]

    def scores(*asked):
        verifier.encode(rows := [Row(Source.of_ids([5, 6])) for _ in asked])
        trees = [Tree([0, 7, 8], [-1, 0, 1], head=head) for head in asked]
        return list(verifier.score(dict(zip(rows, trees, strict=True))).values())

    for head, mixed in zip(kinds, scores(*kinds), strict=True):
        [alone] = scores(head)
        np.testing.assert_array_equal(mixed.best_scores[:, :2], alone.best_scores[:, :2])
        for name in ("log_sum_exp", "logits"):
            if getattr(alone, name) is not None:
                np.testing.assert_array_equal(getattr(mixed, name), getattr(alone, name))
    assert verifier.decoder.program.is_screening


@pytest.mark.parametrize("family", ["t5", "bart"])
@pytest.mark.parametrize("num_beams", [1, 4])
def test_a_model_with_a_screened_head_decodes_as_transformers_does(tiny, family, num_beams):
    model, settings = (
        tiny(family, config={"vocab_size": 5000}),
        {"max_new_tokens": 12, "num_beams": num_beams},
    )
    results = model.generator.generate(CORPUS, Options(raw=True, **settings))
    assert list(map(full_ids, results)) == [model.greedy(text, **settings) for text in CORPUS]
    assert model.generator.runtime.loop.verifier.decoder.program.is_screening
