"""These tests cover the trainable network, its objective and its corpus."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from blockdraft.export.readers import READERS
from blockdraft.export.trained_drafter import TrainedDrafter
from blockdraft.training import objective
from blockdraft.training.corpus import Corpus, Shard
from blockdraft.training.layers import Layers, Tensors
from blockdraft.training.network import PADDING, DrafterNetwork
from blockdraft.training.optimiser import Optimiser
from blockdraft.training.recipe import Recipe
from blockdraft.training.sampled_softmax import sample_shortlist
from tests.tiny import FAMILIES

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def stored(trained):
    weights = trained("block")[1].weights
    return weights, Shard(weights.with_name("held-out.ids")).read(states=True)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()  # or products may be in BF16
def test_an_own_encoder_starts_as_the_verifiers(tiny, family):
    model, ids = tiny(family).model, torch.tensor([[9, 30, 17, 40, 8] * 4])
    stack, tensors = READERS[model.config.model_type](model).encoder, Tensors(CPU)
    states = Layers(tensors, stack, 0).run(
        tensors[stack.embedding][ids], torch.arange(20)[None], ids[:, None] > 0
    )
    torch.testing.assert_close(states, model.get_encoder()(ids).last_hidden_state, atol=1e-4, rtol=1e-4)


@settings(max_examples=10)
@given(seed=st.integers(0, 1000), ratio=st.sampled_from([0.5, 1.0]))
def test_glancing_reveals_right_tokens_and_drops_them_from_the_loss(stored, seed, ratio):
    torch.manual_seed(seed)
    network = DrafterNetwork(TrainedDrafter.load(stored[0]), CPU)
    source, targets = objective._encode(network, stored[1])
    cuts = torch.randint(0, targets.shape[1] - 1, (len(targets), 2))
    masked = objective._with_blocks(network, targets, cuts)
    is_mask = (masked.tokens == network.drafter.mask_token) & (masked.labels != PADDING)
    wrong = is_mask & ~objective._hits(network, source, targets, masked)
    glanced = objective._glance(network, masked, wrong, cuts, ratio)
    rows, columns = (glanced.tokens != masked.tokens).nonzero().T
    assert 0 < len(rows) <= ratio * wrong.sum()
    assert torch.equal(glanced.tokens[rows, columns], targets[rows, masked.positions[rows, columns]])
    assert (glanced.labels[rows, columns - 1] == PADDING).all()
    assert (glanced.labels != masked.labels).sum() == len(rows)


def test_a_token_outside_the_shortlist_can_be_drafted_from_the_source(stored):
    drafter, example = TrainedDrafter.load(stored[0]), stored[1][0]
    token = int(example.source[0])
    drafter = replace(
        drafter, kind="step", reranker=None, shortlist=drafter.shortlist[drafter.shortlist != token]
    )
    network, recipe = DrafterNetwork(drafter, CPU), Recipe()
    batch, optimiser = (
        [replace(example, target=np.array([0, token, token], np.int32))],
        Optimiser(network, recipe),
    )
    assert objective.tokens_per_pass(network, [batch]) == 1
    for _ in range(20):
        objective.loss(network, batch, recipe, 0).backward()
        optimiser.step(1)
    assert objective.tokens_per_pass(network, [batch]) == 2


def test_a_restored_optimiser_takes_the_same_step(stored):
    def step(network, optimiser):
        torch.manual_seed(0)
        objective.loss(network, stored[1], Recipe(), 0).backward()
        optimiser.step(1)

    networks = [DrafterNetwork(TrainedDrafter.load(stored[0]), CPU) for _ in range(2)]
    first, second, restored = (Optimiser(network, Recipe()) for network in (*networks, networks[1]))
    for network, optimiser in zip(networks, (first, second), strict=True):
        step(network, optimiser)
    restored.restore(second.state())
    for network, optimiser in zip(networks, (first, restored), strict=True):
        step(network, optimiser)
    torch.testing.assert_close(*(network.matrices + network.tables for network in networks))


def test_an_epoch_gives_each_example_once_from_a_few_shards_at_a_time(tmp_path, monkeypatch):
    shards = [Shard(tmp_path / f"{index}.ids") for index in range(40)]
    for index, shard in enumerate(shards):
        shard.write_ids([[index, row] for row in range(5)], [[0, 1]] * 5)
    read, opened = Shard.read, []
    monkeypatch.setattr(
        Shard, "read", lambda shard, states: opened.append(shard) or read(shard, states=states)
    )
    batches = Corpus(shards, [], with_states=False).batches(tokens=10, seed=0)
    first = next(batches)
    assert len(opened) <= 8
    seen = [tuple(example.source) for batch in (first, *islice(batches, 39)) for example in batch]
    assert sorted(seen) == [(index, row) for index in range(40) for row in range(5)]


def test_a_sample_of_the_shortlist_holds_the_labels_and_estimates_the_softmaxs_sum_without_bias():
    torch.manual_seed(0)
    listed, labels = 8000, torch.tensor([[3], [5000], [7999], [8000]])
    weights, samples = (
        torch.rand(listed) * torch.arange(listed),
        [sample_shortlist(listed, labels) for _ in range(50)],
    )
    assert all(
        {3, 5000, 7999} < set(sample.slots.tolist()) and len(sample.slots) < listed / 3 for sample in samples
    )
    sums = torch.stack([(weights[sample.slots] * sample.log_weights.exp()).sum() for sample in samples])
    assert sums.mean().item() == pytest.approx(weights.sum().item(), rel=0.01)
    whole = sample_shortlist(900, labels[:1])
    assert whole.slots.tolist() == list(range(900))
    assert not whole.log_weights.any()
