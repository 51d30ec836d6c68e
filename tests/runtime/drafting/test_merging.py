"""Drafters that disagree."""

import random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockdraft import Generator, Options
from blockdraft.bundle.manifest import Costs
from blockdraft.runtime.drafting.acceptance import AcceptanceStats
from blockdraft.runtime.drafting.draft import Draft
from blockdraft.runtime.drafting.merging import Candidates
from tests.backends import load
from tests.drafters import full_ids
from tests.tiny import CORPUS

LENGTH = {"min_new_tokens": 60, "max_new_tokens": 60}
FREE, EXPENSIVE = ([[1, 1 + price, 1 + 15 * price]] for price in (0.001, 0.3))


NODES = st.lists(st.tuples(st.integers(0, 3), st.floats(0.01, 0.99), st.integers(0, 2)), max_size=7)


def paths_of(tokens, parents):
    paths = {-1: ()}
    for node, (token, parent) in enumerate(zip(tokens, parents, strict=True)):
        paths[node] = (*paths[parent], token)
    return list(paths.values())[1:]


@given(st.lists(NODES, max_size=4), st.integers(0, 9), st.booleans())
def test_the_best_candidates_form_a_tree_of_drafted_paths_without_eos(nodes, count, branching):
    drafts = [Draft() for _ in nodes]
    for draft, own in zip(drafts, nodes, strict=True):
        for token, confidence, back in own:
            draft.add(token, confidence, max(len(draft.tokens) - 1 - back, -1))
    proposals = [(draft, AcceptanceStats().path_probs(draft)) for draft in drafts]
    sequence = SimpleNamespace(tokens=[7], rules=SimpleNamespace(eos_tokens=(0,)))
    candidates = Candidates(sequence, proposals, branching=branching)
    tree = candidates.best(count)
    paths = [path[1:] for path in paths_of(tree.tokens, tree.parents)]
    allowed = {
        path for draft in drafts for path in paths_of(draft.tokens, draft.parents) if 0 not in path
    } | {()}
    assert allowed.issuperset(paths)
    assert candidates.probs == sorted(candidates.probs, reverse=True)
    if branching:
        assert len(set(paths)) == len(paths) == min(count + 1, len(allowed))
    else:
        assert tree.parents == list(range(-1, len(paths) - 1))


def decode(generator, answer, patch, passes, **settings):
    """Both drafters are as confident, and at each position a coin says which of them is right."""

    def drafter(side):
        def propose(batch, limits, estimates):
            start = batch[0].generated
            is_right = random.Random(start).randrange(2) == side
            tokens = (answer[start:] if is_right else [5 + (answer[start] == 5)] * 3)[: min(3, limits[0])]
            return [Draft(tokens, [0.5, 0.9, 0.9][: len(tokens)])]

        return propose

    trees, score = [], type(generator.runtime.loop.verifier).score
    patch.setattr(
        generator.runtime.loop.verifier,
        "score",
        lambda rows: trees.extend(rows.values()) or score(generator.runtime.loop.verifier, rows),
    )
    for side, name in enumerate(("model", "copy")):
        patch.setattr(generator.runtime.drafters[name], "draft", drafter(side))
    patch.setattr(generator.runtime.planner, "costs", None)  # so that it is put back afterwards
    generator.use_costs(Costs([1], [1, 2, 16], passes, [0.001]))
    [result] = generator.generate(CORPUS[0], Options(**LENGTH, **settings))
    return result, trees


def has_branches(trees):
    return any(len(set(tree.parents)) < len(tree.parents) for tree in trees)


@pytest.fixture(scope="module")
def answer(tiny):
    return tiny("t5", calm=True, max_length=14).greedy(CORPUS[0], **LENGTH)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("block_size", [None, 6, 4])
def test_both_branches_are_verified_in_one_pass(trained, answer, monkeypatch, block_size):
    generator = load(trained("step")[0])
    alone, _ = decode(generator, answer, monkeypatch, FREE, block_size=block_size, drafter="model")
    result, trees = decode(generator, answer, monkeypatch, FREE, block_size=block_size)
    assert full_ids(result) == full_ids(alone) == answer
    assert has_branches(trees)
    assert max(len(tree.tokens) for tree in trees) <= 1 + (block_size or 15)
    assert result.verifier_passes < (alone.verifier_passes if block_size == 4 else 16)


def test_a_branch_is_left_out_where_it_does_not_pay(trained, answer, monkeypatch):
    def width(passes):
        _, trees = decode(Generator.load(trained("step")[0], threads=1), answer, monkeypatch, passes)
        return sum(len(tree.tokens) - 1 for tree in trees) / len(trees)

    assert width(FREE) > 5 > 3 > width(EXPENSIVE)


@pytest.mark.parametrize("settings", [{"beta": 2}, {"beta": 2, "block_size": 6}])
def test_relaxed_verification_keeps_its_chain(trained, answer, monkeypatch, settings):
    _, trees = decode(Generator.load(trained("step")[0], threads=1), answer, monkeypatch, FREE, **settings)
    assert max(len(tree.tokens) for tree in trees) == 4
    assert not has_branches(trees)
