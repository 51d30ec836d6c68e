"""Drafters that are networks, through the one loop."""

import json
import shutil

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from blockdraft import Generator, Options
from blockdraft.bundle.folder import Bundle
from blockdraft.export import attach_drafter, export_bundle
from tests.drafters import Recorded, full_ids
from tests.tiny import CORPUS, save_checkpoint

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
    return noisy, Generator(export_bundle(model.checkpoint, folder / "bundle", drafter=checkpoint), threads=1)


@pytest.fixture(scope="module", params=["sibling", "step", "block"])
def generator(request, sibling, trained):
    return sibling[1] if request.param == "sibling" else Generator.load(trained(request.param)[0], threads=1)


@given(
    block_size=st.none() | st.integers(1, 12), batch_size=st.integers(1, 8), order=st.permutations(range(7))
)
def test_output_is_the_verifiers_own(generator, answers, block_size, batch_size, order):
    options = Options(block_size=block_size, batch_size=batch_size, max_new_tokens=40)
    results = generator.generate([TEXTS[it] for it in order], options)
    assert [full_ids(it) for it in results] == [answers[it] for it in order]
    assert sum(it.verifier_passes for it in results) < sum(map(len, answers))


@pytest.mark.parametrize(("beta", "tau"), [(1, 0.0), (3, 1.0), (5, 3.0)])
def test_a_row_drafts_in_a_batch_as_it_does_alone(generator, beta, tau):
    def drafts(batch_size):
        drafter = Recorded(generator.drafter("model"))
        generator.generate(
            TEXTS,
            Options(
                drafter=drafter, block_size=5, beta=beta, tau=tau, batch_size=batch_size, max_new_tokens=40
            ),
        )
        return sorted(drafter.drafts)

    assert drafts(3) == drafts(1)


def test_requests_with_different_drafters_and_blocks_share_a_batch(generator, answers):
    settings = [{"drafter": "none"}, {"block_size": 2}, {"drafter": "copy"}, {"block_size": 9}, {}]
    streams = [
        generator.stream(text, Options(max_new_tokens=40, **it))
        for text, it in zip(TEXTS, settings, strict=False)
    ]
    firsts = [next(it) for it in streams]
    for first, stream, answer in zip(firsts, streams, answers, strict=False):
        assert full_ids([first, *stream][-1].result) == answer


def test_a_siblings_drafts_are_its_greedy_continuations_after_every_rollback(sibling):
    noisy, generator = sibling
    drafter = Recorded(generator.drafter("auto"))
    results = generator.generate(
        TEXTS[:4], Options(drafter=drafter, block_size=4, batch_size=3, max_new_tokens=40)
    )
    assert 1.2 < sum(it.generated_tokens for it in results) / sum(it.verifier_passes for it in results) < 4.5
    for source, tokens, draft in drafter.drafts:
        logits = noisy(torch.tensor([source]), decoder_input_ids=torch.tensor([tokens + draft[:-1]])).logits
        assert logits[0, len(tokens) - 1 :].argmax(-1).tolist() == draft


def test_a_perfect_sibling_keeps_the_rules_and_fills_every_block(tiny, bundle_copy):
    ruled = tiny("bart", forced_bos_token_id=0, no_repeat_ngram_size=2, min_length=31, max_length=31)
    generator = Generator(attach_drafter(bundle_copy(ruled.bundle), ruled.checkpoint))
    [result] = generator.generate(CORPUS[0], Options(block_size=4))
    assert (full_ids(result), result.verifier_passes) == (ruled.greedy(CORPUS[0]), 6)


def test_a_sibling_with_few_positions_survives_long_text(tiny, bundle_copy, tmp_path):
    short = save_checkpoint(tmp_path / "short", "bart", config={"max_position_embeddings": 8})
    generator = Generator(attach_drafter(bundle_copy(tiny("bart").bundle), short))
    [result] = generator.generate(CORPUS[0], Options(block_size=4, max_new_tokens=20))
    assert full_ids(result) == tiny("bart").greedy(CORPUS[0], max_new_tokens=20)


def test_a_step_drafter_stops_when_it_is_unsure(trained):
    generator = Generator.load(trained("step")[0], threads=1)
    drafter = Recorded(generator.drafter("auto"))
    generator.generate(TEXTS, Options(drafter=drafter, batch_size=1, max_new_tokens=40))
    lengths = {len(draft) for _, tokens, draft in drafter.drafts if len(tokens) < 20}
    assert min(lengths) <= 1 < max(lengths)


def test_another_vocabulary_is_refused_by_name(cli, model, tiny, bundle_copy, tmp_path):
    bundle, reordered = bundle_copy(model.bundle), shutil.copytree(model.checkpoint, tmp_path / "reordered")
    content = json.loads((reordered / "tokenizer.json").read_text())
    content["model"]["vocab"][10:30] = reversed(content["model"]["vocab"][10:30])
    (reordered / "tokenizer.json").write_text(json.dumps(content))
    for drafter, cause in ((tiny("bart").checkpoint, "320 tokens against"), (reordered, "token 10 is")):
        done = cli("attach", bundle, drafter)
        assert f"The drafter {drafter} has another vocabulary than checkpoint: {cause}" in done.stderr
    assert Bundle.open(bundle).manifest.drafter is None


def test_a_drafter_trained_for_another_verifier_is_refused_by_name(cli, trained, tmp_path):
    other = save_checkpoint(tmp_path / "other", "t5", seed=1)
    done = cli("export", other, "-o", tmp_path / "bundle", "--drafter", trained("step")[0])
    assert "trained for checkpoint (weights" in done.stderr
    assert "not for other (weights" in done.stderr
    assert not (tmp_path / "bundle").exists()


def test_exporting_again_never_loses_a_trained_drafter(cli, model, trained, bundle_copy, tmp_path):
    bundle = bundle_copy(trained("step")[0])
    drafter, other = Bundle.open(bundle).manifest.drafter, save_checkpoint(tmp_path / "other", "t5", seed=1)
    assert cli("export", model.checkpoint, "-o", bundle).exit_code == 0
    assert "--drafter none" in cli("export", other, "-o", bundle).stderr
    assert Bundle.open(bundle).manifest.drafter == drafter
    assert "Drafter:    step" in cli("info", bundle).stdout
    assert cli("export", other, "-o", bundle, "--drafter=none").exit_code == 0
    assert not list(bundle.glob("drafter*"))


def test_a_file_that_is_no_drafter_is_explained(cli, model, bundle_copy):
    bundle = bundle_copy(model.bundle)
    assert "did not write it" in cli("attach", bundle, model.checkpoint / "model.safetensors").stderr
    assert "holds no trained drafter" in cli("attach", bundle, model.bundle).stderr
