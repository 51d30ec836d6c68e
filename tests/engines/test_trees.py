"""A pass over token trees, against what `transformers` gives each path alone."""

import random
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from blockdraft import Generator
from blockdraft.engines.rows import Head, Row, Scores, Source, Tree
from blockdraft.export.precision import sensitivity
from blockdraft.runtime.scoring import Scorer
from tests.tiny import FAMILIES

UNLIKE = ("t5", "umt5", "bart", "marian-separate", "nllb")  # Each treats positions in its own way.
FULL_HEAD = Head(candidates=64, logprobs=True, hidden_states=True)


def random_ids(rng, count):
    return [rng.randrange(5, 70) for _ in range(count)]


def truth(model, source, path):
    """The logits and the decoder's last hidden state at the end of a path."""
    inputs = {"input_ids": torch.tensor([source]), "decoder_input_ids": torch.tensor([path])}
    hidden = []
    with model.model.get_decoder().register_forward_hook(lambda *call: hidden.append(call[-1][0])):
        return model.model(**inputs).logits[0, -1].numpy(), hidden[0][0, -1].numpy()


def errors(model, nodes):
    """How far each output of each node is from the truth."""
    for source, path, named, scores in nodes:
        logits, hidden = truth(model, source, path)
        yield np.abs(scores.best_scores - logits[scores.best_ids]).max()
        yield np.abs(scores.best_scores + np.sort(-logits)[: len(scores.best_ids)]).max()
        if scores.log_sum_exp is not None:
            yield abs(scores.log_sum_exp[0] - np.logaddexp.reduce(logits))
            yield np.abs(scores.named_logits - logits[named]).max()
            yield np.abs(scores.hidden_states - hidden).max()


def random_walk(verifier, rng, steps):
    """Rows come and go. Each keeps one random node, or several as a beam search would. Yields each node."""
    hypotheses = {}
    for _ in range(steps):
        if len(hypotheses) > 1 and rng.random() < 0.3:
            verifier.remove(leaving := rng.choice(list(hypotheses)))
            del hypotheses[leaving]
        if len(hypotheses) < 2 or (len(hypotheses) < 4 and rng.random() < 0.3):
            verifier.encode([row := Row(Source.of_ids(random_ids(rng, rng.randint(1, 50))))])
            hypotheses[row] = [[]]
        trees, paths = {}, {}
        for row, cached in hypotheses.items():
            size = rng.randint(1, 7)
            parents = [rng.randrange(-len(cached), node) for node in range(size)]
            trees[row] = Tree(random_ids(rng, size), parents, named=[random_ids(rng, 3) for _ in parents])
            paths[row] = []
            for token, parent in zip(trees[row].tokens, parents, strict=True):
                paths[row].append([*(paths[row][parent] if parent >= 0 else cached[-1 - parent]), token])
        scores = verifier.score(trees, rng.choice([FULL_HEAD, Head()]))
        for row, tree in trees.items():
            for node, path in enumerate(paths[row]):
                own = Scores._make(None if array is None else array[node] for array in scores[row])
                yield row.source.ids, path, tree.named[node], own
            kept = rng.choices(range(len(tree.tokens)), k=rng.choice([1, 1, 3]))
            verifier.keep(row, kept)
            hypotheses[row] = [paths[row][node] for node in kept]


@contextmanager
def counted_moves(generator):
    """The loop is idle, so the test has the engine to itself."""
    verifier, moves = generator.runtime.loop.verifier, []
    with pytest.MonkeyPatch.context() as patch:
        move = verifier._move_slots
        patch.setattr(verifier, "_move_slots", lambda *call: moves.append(move(*call)))
        try:
            yield verifier, moves
        finally:
            verifier.reset()


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in UNLIKE else pytest.mark.large) for name in FAMILIES]
)
@settings(max_examples=2, phases=[Phase.generate])
@given(rng=st.integers(0, 10**6).map(random.Random))
def test_each_node_gets_the_logits_of_its_path_alone(tiny, family, rng):
    with counted_moves(tiny(family).generator) as (verifier, moves):
        assert max(errors(tiny(family), random_walk(verifier, rng, steps=8))) < 3e-4
    assert moves, "no side branch was accepted"


@pytest.mark.parametrize("family", ["t5", "bart"])
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_in_low_precisions_a_node_gets_what_its_path_gets_as_a_chain(tiny, family, precision, monkeypatch):
    """Rounding moves a few nodes a little. One that saw a wrong slot would be off by about 1."""
    monkeypatch.setattr(sensitivity, "TOLERANCE", 100)  # so that every layer is quantised
    bundle = tiny(family, f"fp32,{precision}", max_length=30).bundle
    generator, found = Generator.load(bundle, precision=precision, threads=1), []
    with counted_moves(generator) as (verifier, moves):
        nodes = list(random_walk(verifier, random.Random(0), steps=8))
    for source, path, named, scores in nodes:
        chain = Scorer(generator).score(source, path, named=[named] * len(path), hidden_states=True)
        pairs = [(ours, theirs[-1]) for ours, theirs in zip(scores, chain, strict=True) if ours is not None]
        found += [np.abs(ours[:3] - theirs[:3]).max() for ours, theirs in pairs[1:]]
    assert moves
    assert np.mean(found) < 0.01


@pytest.mark.real
@pytest.mark.large
def test_t5_small_scores_trees_as_transformers_does(published):
    model = published("google-t5/t5-small")
    with counted_moves(model.generator) as (verifier, moves):
        assert (
            max(errors(model, random_walk(verifier, random.Random(0), steps=5))) < 3e-3
        )  # of logits near 50
    assert moves


@given(rng=st.integers(0, 10**6).map(random.Random), beams=st.integers(1, 4))
def test_dead_slots_never_outnumber_live_ones_and_every_hypothesis_keeps_its_tokens(rng, beams):
    row, cache, hypotheses, fresh = Row(Source.of_ids([1])), {}, [[]], iter(range(10**6))
    for _ in range(30):
        parents = [rng.randrange(-len(hypotheses), node) for node in range(8)]
        tree = Tree([next(fresh) for _ in parents], parents)
        cache |= enumerate(tree.tokens, row.length)
        seen = [[cache[slot] for slot in sorted(cache) if path >> slot & 1] for path in row.place(tree)]
        for tokens, token, parent in zip(seen, tree.tokens, parents, strict=True):
            assert tokens == [*(seen[parent] if parent >= 0 else hypotheses[-1 - parent]), token]
        kept = rng.sample(range(8), beams)
        for source, target in row.keep(kept).items():
            cache[target] = cache[source]
        hypotheses = [seen[node] for node in kept]
        live = len(set().union(*hypotheses))
        assert live <= row.length <= (live if beams == 1 else 2 * live)
