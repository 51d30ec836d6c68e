"""Drafters that are networks, through the one loop."""

import math
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from blockdraft import Options
from blockdraft.export import attach_drafter, export_bundle
from blockdraft.runtime.drafting.acceptance import AcceptanceEstimate, AcceptanceStats
from tests.backends import load
from tests.calls import together
from tests.drafters import Recorded, accepted_tokens, full_ids, tokens_per_pass
from tests.tiny import CORPUS, save_checkpoint
from tests.tiny_fairseq import save_translator

pytestmark = pytest.mark.usefixtures("backend")

TEXTS = ["The ferry", "to the island", "leaves at 7:45, and", *CORPUS[:3], "ferry ferry to"]


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("t5", calm=True, max_length=14)


@pytest.fixture(scope="module")
def answers(model):
    return [model.greedy(text, max_new_tokens=40) for text in TEXTS]


@pytest.fixture(scope="module")
def sibling(model, tmp_path_factory):
    """The verifier with noise in its weights, so that it is partly right."""
    folder = tmp_path_factory.mktemp("sibling")
    checkpoint = shutil.copytree(model.checkpoint, folder / "checkpoint")
    noisy, random = (
        transformers.AutoModelForSeq2SeqLM.from_pretrained(checkpoint),
        torch.Generator().manual_seed(0),
    )
    for weight in noisy.requires_grad_(False).parameters():
        weight.mul_(1 + 0.1 * torch.randn(weight.shape, generator=random))
    noisy.save_pretrained(checkpoint)
    return noisy, export_bundle(model.checkpoint, folder / "bundle", drafter=checkpoint).folder


@pytest.fixture(scope="module", params=["sibling", "step", "block"])
def generator(request, backend, sibling, trained):
    return load(sibling[1] if request.param == "sibling" else trained(request.param)[0])


@settings(max_examples=3, phases=[Phase.generate])  # shrinking a failure would take minutes
@given(
    block_size=st.none() | st.integers(1, 12), batch_size=st.integers(1, 8), order=st.permutations(range(7))
)
def test_output_is_the_verifiers_own(generator, answers, block_size, batch_size, order):
    options = Options(block_size=block_size, batch_size=batch_size, max_new_tokens=40)
    results = generator.generate([TEXTS[row] for row in order], options)
    assert [full_ids(result) for result in results] == [answers[row] for row in order]
    if block_size is not None:  # or a drafter that is never confident may draft nothing
        assert sum(result.verifier_passes for result in results) < sum(map(len, answers))


@pytest.mark.parametrize(("beta", "tau"), [(1, 0.0), (3, 1.0), (5, 3.0)])
def test_a_row_drafts_in_a_batch_as_it_does_alone(generator, beta, tau):
    def drafts(batch_size):
        drafter = Recorded(generator.runtime.drafters["model"])
        generator.generate(
            TEXTS,
            Options(
                drafter=drafter, block_size=5, beta=beta, tau=tau, batch_size=batch_size, max_new_tokens=40
            ),
        )
        assert drafter.proposed_tokens
        return sorted(drafter.drafts)

    assert drafts(3) == drafts(1)


def test_requests_with_different_drafters_and_blocks_share_a_batch(generator, answers):
    requests = [{"drafter": "none"}, {"block_size": 2}, {"drafter": "copy"}, {"block_size": 9}, {}]
    results, rows = together(generator, TEXTS[:5], [Options(max_new_tokens=40, **each) for each in requests])
    assert rows == 5
    assert list(map(full_ids, results)) == answers[:5]
    assert accepted_tokens(results[:1]) == 0
    assert accepted_tokens(results[1:]) > 0


def test_a_row_that_sits_out_steps_leaves_the_drafts_of_its_neighbours_alone(generator, answers):
    """The first row is in its target prefix, so the planner does not ask for its drafts."""

    def drafts(count):
        drafter = Recorded(generator.runtime.drafters["model"])
        options = Options(drafter=drafter, block_size=3, max_new_tokens=12)
        own = [options, replace(options, target_prefix="the island")]
        assert together(generator, TEXTS[:count], own[:count])[1] == count
        first = generator.prompter.build(TEXTS[0], options).source_ids
        return [entry for entry in drafter.drafts if entry[0] == first]

    assert drafts(2) == drafts(1) != []


def test_a_siblings_drafts_are_its_greedy_continuations_after_every_rollback(sibling):
    noisy, generator = sibling[0], load(sibling[1])
    drafter = Recorded(generator.runtime.drafters["model"])
    results = generator.generate(
        TEXTS[:4], Options(drafter=drafter, block_size=4, batch_size=3, max_new_tokens=40)
    )
    assert 1.2 < tokens_per_pass(results) < 4.5
    for source, tokens, draft in drafter.drafts:
        logits = noisy(torch.tensor([source]), decoder_input_ids=torch.tensor([tokens + draft[:-1]])).logits
        assert logits[0, len(tokens) - 1 :].argmax(-1).tolist() == draft


def test_a_perfect_sibling_keeps_the_rules_and_fills_every_block(tiny, bundle_copy):
    ruled = tiny("bart", forced_bos_token_id=0, no_repeat_ngram_size=2, min_length=31, max_length=31)
    generator = load(attach_drafter(bundle_copy(ruled.bundle), ruled.checkpoint).folder)
    [result] = generator.generate(CORPUS[0], Options(block_size=4))
    assert full_ids(result) == ruled.greedy(CORPUS[0])
    assert result.verifier_passes == (
        7 if generator.runtime.backend.gpu else 6
    )  # a chain ends where a rule applies


def test_a_sibling_with_few_positions_survives_long_text(tiny, bundle_copy, tmp_path):
    short = save_checkpoint(tmp_path / "short", "bart", config={"max_position_embeddings": 8})
    generator = load(attach_drafter(bundle_copy(tiny("bart").bundle), short).folder)
    drafter = Recorded(generator.runtime.drafters["model"])
    [result] = generator.generate(CORPUS[0], Options(drafter=drafter, block_size=4, max_new_tokens=20))
    assert any(draft for _, tokens, draft in drafter.drafts if len(tokens) > 8)
    assert full_ids(result) == tiny("bart").greedy(CORPUS[0], max_new_tokens=20)


@pytest.mark.parametrize("block_size", [None, 1, 7])
def test_the_papers_drafter_changes_nothing(tmp_path, block_size):
    verifier, drafter = save_translator(tmp_path)
    generator = load(export_bundle(verifier, tmp_path / "bundle", drafter=drafter).folder)
    drafter = Recorded(generator.runtime.drafters["model"])
    drafted, plain = (
        generator.generate(
            TEXTS, Options(raw=True, drafter=choice, block_size=block_size, batch_size=3, max_new_tokens=20)
        )
        for choice in (drafter, "none")
    )
    assert list(map(full_ids, drafted)) == list(map(full_ids, plain))
    assert max(len(draft) for _, _, draft in drafter.drafts) == (block_size or 3)  # its own block is 3


def test_a_drafter_that_misses_steps_catches_up_to_the_drafts_of_one_that_does_not(generator, answers):
    def drafts(period):
        drafter = Recorded(model, lambda sequence: sequence.generated % period == 0)
        options = Options(drafter=drafter, block_size=4, batch_size=1, max_new_tokens=40)
        assert list(map(full_ids, generator.generate(TEXTS[:3], options))) == answers[:3]
        return {(*source, None, *tokens): draft for source, tokens, draft in drafter.drafts if draft}

    model = generator.runtime.drafters["model"]
    punctual, late = drafts(1), drafts(9)
    shared = [key for key in late.keys() & punctual.keys() if key[-2] is not None]  # after the first step
    assert shared
    assert [late[key] for key in shared] == [punctual[key] for key in shared]


def test_a_step_drafter_stops_when_its_draft_is_unlikely_to_be_accepted(sibling):
    generator, floor = load(sibling[1]), 0.02
    drafter = Recorded(
        generator.runtime.drafters["model"], estimate=AcceptanceEstimate(AcceptanceStats(), floor)
    )
    generator.generate(TEXTS, Options(drafter=drafter, block_size=9, batch_size=1, max_new_tokens=40))
    early = [
        own
        for own, (_, tokens, _) in zip(drafter.confidences, drafter.drafts, strict=True)
        if len(tokens) < 30
    ]
    if generator.runtime.capabilities.runs_chains:  # A chain on a GPU runs to its end.
        assert max(map(len, early)) == 9
    else:
        assert min(math.prod(own[:-1]) for own in early) >= floor
        assert min(map(len, early)) < 9
        assert max(map(len, early)) > 1
