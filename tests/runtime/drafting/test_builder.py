"""Trees from a network's candidates, against a search of every path."""

import random
from itertools import product
from math import prod

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockdraft import Generator, Options
from blockdraft.runtime.drafting.acceptance import FULL_TREE
from blockdraft.runtime.drafting.builder import DraftBuilder, grow
from tests.backends import load
from tests.drafters import Recorded, full_ids
from tests.runtime.drafting.test_merging import paths_of
from tests.tiny import CORPUS

TOKENS = (5, 6, 7)


@pytest.fixture(scope="module")
def generator(tiny):
    return Generator.load(tiny("t5", max_length=14).bundle, threads=1)


@given(seed=st.integers(0, 10**6), limit=st.integers(1, 6))
def test_a_tree_holds_the_likeliest_paths(generator, seed, limit):
    def distribution(path):
        weights = [random.Random(f"{seed} {path} {token}").random() ** 3 + 0.01 for token in (*TOKENS, None)]
        return {token: weight / sum(weights) for token, weight in zip(TOKENS, weights, strict=False)}

    def predict(growing):
        ranked = sorted(distribution(tuple(growing[0].path[1:])).items(), key=lambda item: -item[1])
        return [tuple(map(list, zip(*ranked, strict=True)))]

    sequence = generator.tasks.from_text("ferry", Options(raw=True)).decodings[0].requests[0].sequence
    grow([builder := DraftBuilder(sequence, limit, FULL_TREE)], predict)
    probs = {
        path: prod(distribution(path[:at])[token] for at, token in enumerate(path))
        for length in range(1, limit + 1)
        for path in product(TOKENS, repeat=length)
    }
    best = sorted(probs, key=lambda path: -probs[path])[:limit]
    assert paths_of(builder.draft.tokens, builder.draft.parents) == best
    assert FULL_TREE.stats.path_probs(builder.draft) == pytest.approx([probs[path] for path in best])


@pytest.mark.parametrize("kind", ["step", "block"])
def test_a_tree_needs_fewer_passes_than_a_chain_of_as_many_tokens(trained, sources, kind):
    generator, texts = load(trained(kind)[0]), CORPUS + sources.read_text().splitlines()[:20]
    chain, tree = (
        generator.generate(texts, Options(drafter=drafter, block_size=8, max_new_tokens=30))
        for drafter in (Recorded(generator.runtime.drafters["model"]), "model")
    )
    assert list(map(full_ids, tree)) == list(map(full_ids, chain))
    assert sum(result.verifier_passes for result in tree) < sum(result.verifier_passes for result in chain)
