"""`train` goes from text to an attached drafter."""

import json
import logging
import re
import shlex
from dataclasses import replace

import pytest
import torch

from blockdraft import Generator, Options
from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.staging import staged
from blockdraft.export import attach_drafter
from blockdraft.export.trained_drafter import TrainedDrafter
from blockdraft.files.input_file import InputFile
from blockdraft.training import TrainingOptions, distillation, objective, train_drafter
from blockdraft.training.corpus import Shard
from blockdraft.training.network import DrafterNetwork
from blockdraft.training.selection import attach_if_better
from blockdraft.training.text_files import TextFiles
from tests.drafters import Recorded, full_ids, tokens_per_pass
from tests.tiny import CORPUS

QUICK = TrainingOptions(epochs=0.2, width=64, block_size=4, device="cpu", threads=1)
BRIEF = ("--epochs=0.01", "--width=32", "--threads=1")
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]


@pytest.fixture
def model(tiny):
    return tiny("t5", calm=True, max_length=14)


@pytest.fixture
def bundle(model, bundle_copy):
    return bundle_copy(model.bundle)


def logged_tokens_per_pass(log):
    return [float(figure) for figure in re.findall(r"([\d.]+) tokens a pass on \d+", log)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_GPU)])
@pytest.mark.parametrize(("kind", "own_encoder"), [("step", False), ("block", False), ("block", True)])
def test_acceptance_rises_and_tokens_per_pass_is_what_decoding_gives(
    model, trained, sources, kind, own_encoder, device
):
    bundle, outcome = trained(kind, own_encoder, device)
    texts = [line.source for line in TextFiles.survey(InputFile.of(sources), None).held_out]
    generator = Generator.load(bundle, threads=1)
    trees, chains = (
        generator.generate(texts, Options(drafter=drafter, block_size=4))
        for drafter in ("model", Recorded(generator.runtime.drafters["model"]))
    )
    assert [full_ids(result) for result in trees[:10]] == [model.greedy(text) for text in texts[:10]]
    decoded = tokens_per_pass(trees)
    assert outcome.attached
    assert decoded > 1.5  # an untrained drafter gives about 1
    # PyTorch, the replay of the graphs and the real loop agree, up to the stored states being FP16.
    network = DrafterNetwork(TrainedDrafter.load(outcome.weights), torch.device(device))
    held_out = Shard(outcome.weights.with_name("held-out.ids")).read(states=True)
    assert objective.tokens_per_pass(network, [held_out]) == pytest.approx(tokens_per_pass(chains), rel=0.01)
    assert outcome.tokens_per_pass == pytest.approx(decoded, rel=0.01)


@pytest.mark.parametrize("kind", ["step", pytest.param("block", marks=pytest.mark.large)])
def test_progress_shows_the_rise(cli, bundle, sources, kind):
    done = cli(
        "train", bundle, "--sources", sources, "--kind", kind, "--epochs=4", "--width=64", "--threads=1"
    )
    first, *_, last = logged_tokens_per_pass(done.stderr)
    assert first < last - 0.2
    assert done.stdout.startswith("Attached the new drafter")


@pytest.mark.parametrize(
    ("family", "target_lang"), [("nllb", "deu_Latn"), ("mbart", "de_DE"), ("marian-separate", None)]
)
def test_other_families_train_on_given_targets(tiny, bundle_copy, sources, family, target_lang):
    bundle = bundle_copy(tiny(family, max_length=12).bundle)
    train_drafter(bundle, sources, sources, replace(QUICK, target_lang=target_lang))
    generator = Generator.load(bundle, threads=1)
    drafter = Recorded(generator.runtime.drafters["model"])
    drafted, plain = (
        generator.generate(CORPUS, Options(drafter=choice, block_size=4, target_lang=target_lang))
        for choice in (drafter, "none")
    )
    assert drafter.proposed_tokens > len(drafter.drafts)
    assert list(map(full_ids, drafted)) == list(map(full_ids, plain))


def test_a_source_token_that_the_target_vocabulary_lacks_is_never_drafted(tiny, bundle_copy, sources):
    bundle = bundle_copy(tiny("marian-separate", max_length=12).bundle)
    weights = train_drafter(bundle, sources, options=QUICK).weights
    pointing = TrainedDrafter.load(weights)
    pointing.bias[:] = -100  # only the source's tokens are left
    pointing.save(weights)
    generator = Generator(attach_drafter(bundle, weights), threads=1)
    drafter = Recorded(generator.runtime.drafters["model"])
    generator.generate(CORPUS, Options(drafter=drafter, block_size=6))
    drafted = [token for _, _, draft in drafter.drafts for token in draft]
    assert max(drafted) < generator.bundle.manifest.model.target_vocabulary <= max(drafter.drafts[0][0])


def test_given_targets_are_what_is_learnt_and_held_out_lines_are_not(model, bundle, sources, tmp_path):
    (tmp_path / "targets.txt").write_text("Où est la gare?\n" * 600)
    work = train_drafter(bundle, sources, tmp_path / "targets.txt", QUICK).weights.parent
    examples = [example for path in work.glob("[0-9]*.ids") for example in Shard(path).read(states=True)]
    assert {tuple(example.target[1:]) for example in examples} == {
        tuple(model.tokenizer("Où est la gare?").input_ids)
    }
    held_out = Shard(work / "held-out.ids").read(states=True)
    assert not {tuple(example.source) for example in examples} & {
        tuple(example.source) for example in held_out
    }
    for example in (examples[0], held_out[0]):
        states = model.model.encoder(torch.tensor(example.source)[None].long()).last_hidden_state[0]
        assert abs(example.states - states.numpy()).mean() < 0.1 * states.std()  # they come from INT8


def test_an_interrupted_run_resumes_without_distilling_again(bundle, sources, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    options, loss, seen = replace(QUICK, epochs=3), objective.loss, []

    def interrupted_once(network, batch, recipe, progress):
        seen.append(progress)
        if len(seen) == 40:
            raise KeyboardInterrupt
        return loss(network, batch, recipe, progress)

    monkeypatch.setattr("blockdraft.training.trainer.SNAPSHOT_SECONDS", 0)
    monkeypatch.setattr(objective, "loss", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        train_drafter(bundle, sources, options=options)
    assert Bundle.open(bundle).manifest.drafter is None
    before = logged_tokens_per_pass(caplog.text)
    monkeypatch.delattr(Generator, "generate_from_ids")
    assert train_drafter(bundle, sources, options=options).attached
    assert seen[40] == seen[39] > 0.4
    assert logged_tokens_per_pass(caplog.text)[len(before)] == before[-1] > before[0]


def test_the_minutes_bound_preparation_and_training(bundle, sources, monkeypatch, caplog):
    """The clock moves a second each time that it is read."""
    caplog.set_level(logging.INFO)
    clock = iter(range(1, 10**6))
    fake = type("Clock", (), {"monotonic": lambda: next(clock)})
    for module in ("pipeline", "distillation", "trainer"):
        monkeypatch.setattr(f"blockdraft.training.{module}.time", fake)
    monkeypatch.setattr(distillation, "SHARD_TOKENS", 100)
    options = replace(QUICK, minutes=0.5, epochs=1e6)
    work = train_drafter(bundle, sources, options=options).weights.parent
    assert 25 < next(clock) <= 30
    assert "A longer or a second run prepares more" in caplog.text
    prepared = len(list(work.glob("*.ids")))
    train_drafter(bundle, sources, options=options)
    assert len(list(work.glob("*.ids"))) > prepared


def test_training_continues_from_the_attached_drafter(cli, trained, bundle_copy, sources):
    original, outcome = trained("step")
    done = cli(
        "train",
        bundle_copy(original),
        "--sources",
        sources,
        "--epochs=0.1",
        "--block-size=4",
        "--kind=step",
        "--width=64",
        "--threads=1",
    )
    assert "Continuing the attached step drafter" in done.stderr
    assert logged_tokens_per_pass(done.stderr)[0] > 0.8 * outcome.tokens_per_pass > 1.2  # a chain, and a tree


def test_weights_that_cannot_be_attached_are_named_with_the_command(cli, bundle, sources, monkeypatch):
    def locked(*arguments):
        with staged(bundle):
            return attach_if_better(*arguments)

    monkeypatch.setattr("blockdraft.training.pipeline.attach_if_better", locked)
    done = cli("train", bundle, "--sources", sources, *BRIEF)
    assert done.exit_code == 1
    assert "Another process is writing" in done.stderr
    assert cli(*shlex.split(done.stderr.rpartition("with: blockdraft")[2])).exit_code == 0


def test_a_worse_drafter_is_attached_only_when_asked(cli, trained, bundle_copy, sources):
    bundle = bundle_copy(trained("step")[0])
    better = Bundle.open(bundle).manifest.drafter
    command = ["train", bundle, "--sources", sources, *BRIEF, "--fresh"]
    done = cli(*command)
    assert done.stdout.startswith("Did not attach")
    assert Bundle.open(bundle).manifest.drafter == better
    for request in (done.stderr.split("anyway: blockdraft ")[1].split(), [*command, "--replace"]):
        cli("attach", bundle, trained("step")[0])
        assert cli(*request).exit_code == 0
        assert Bundle.open(bundle).manifest.drafter.trained != better.trained


@pytest.mark.parametrize(
    ("lines", "flags", "message"),
    [
        (range(99), [], "99 different lines"),
        ([1, 2, ""] * 200, [], "2 different lines"),
        (range(200), ["--targets", __file__], "has 200 lines and"),
        (range(200), ["--targets", "missing.txt"], "Cannot read missing.txt"),
        (range(200), ["--sources", "-"], "Save it to a file"),
        (range(200), ["--minutes=0"], "above 0"),
        (range(200), ["--block-size=0"], "at least 1"),
        (range(200), ["--target-lang=de"], "no language codes"),
    ],
)
def test_bad_input_is_refused_before_any_work(cli, model, tmp_path, lines, flags, message):
    (tmp_path / "text.txt").write_text("".join(f"{line}\n" for line in lines))
    sources = [] if "--sources" in flags else ["--sources", tmp_path / "text.txt"]
    done = cli("train", model.bundle, *sources, *flags)
    assert done.exit_code == 1
    assert message in done.stderr
    assert not (tmp_path / "cache").exists()


def test_a_target_that_is_not_unicode_is_left_out_and_named(bundle, sources, tmp_path, caplog):
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    targets = ["the \ud800", "the ferry"] * 300
    (path := tmp_path / "targets.jsonl").write_text(
        "".join(json.dumps({"text": text}) + "\n" for text in targets)
    )
    train_drafter(bundle, sources, InputFile(str(path), field="text"), replace(QUICK, epochs=0.01))
    assert re.search(r"left out, such as line \d+: The target is not valid Unicode", caplog.text)


def test_a_line_that_is_not_utf8_is_left_out_and_named(cli, bundle, sources, tmp_path):
    (tmp_path / "text.txt").write_bytes(b"caf\xe9\n" + sources.read_bytes())
    done = cli("train", bundle, "--sources", tmp_path / "text.txt", *BRIEF)
    assert done.exit_code == 0
    assert "is left out: The line is not valid UTF-8" in done.stderr
    assert "Line 1 of" in done.stderr
