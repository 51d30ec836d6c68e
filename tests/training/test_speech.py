"""`train` goes from a folder of recordings to an attached drafter."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from blockdraft import Generator, Options
from blockdraft.export import attach_drafter
from blockdraft.export.trained_drafter import TrainedDrafter
from blockdraft.files.input_file import InputFile
from blockdraft.runtime.scoring import StateKeeper
from blockdraft.training import TrainingOptions, objective, train_drafter
from blockdraft.training.corpus import Example, Shard
from blockdraft.training.network import DrafterNetwork
from blockdraft.training.recordings import Recordings
from tests import backends
from tests.drafters import Recorded, accepted_tokens
from tests.tiny_whisper import POSITIONS, RATE, save_wav, sound
from tests.training.hearing import hears_speech  # noqa: F401

QUICK = TrainingOptions(epochs=6, width=32, layers=1, block_size=4, language="de", device="cpu", threads=1)


@pytest.fixture(scope="module")
def model(tiny):
    """Its outputs always end, as a real model's do."""
    eos = tiny("whisper").tokenizer.eos_token_id
    return tiny("whisper", max_length=10, forced_eos_token_id=eos)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    for seed in range(20):
        save_wav(folder / f"{seed}.wav", sound(1 + 2 * (seed % 2), seed))
    (folder / "damaged.wav").write_bytes(b"RIFF")
    return folder


@pytest.fixture(scope="module", params=["step", pytest.param("block", marks=pytest.mark.large)])
def trained(request, model, folder, tmp_path_factory):
    work = tmp_path_factory.mktemp("trained")
    bundle = shutil.copytree(model.bundle, work / "bundle")
    return bundle, train_drafter(bundle, folder, options=replace(QUICK, kind=request.param, work_dir=work))


@pytest.mark.usefixtures("backend")
def test_its_drafts_are_accepted_and_change_nothing(trained):
    generator, sounds = backends.load(trained[0]), [sound(0.8, 30), sound(3, 31), sound(2, 32)]
    drafted, plain = (
        generator.transcribe(sounds, Options(drafter=choice, block_size=4, language="de"))
        for choice in ("model", "none")
    )
    assert [result.token_ids for result in drafted] == [result.token_ids for result in plain]
    assert accepted_tokens(drafted) > accepted_tokens(plain)


def test_it_learns_prompted_windows_with_timestamps_without_their_padding(model, trained):
    speech = model.generator.bundle.manifest.speech
    paths = trained[1].weights.parent.glob("[0-9]*.ids")
    examples = [example for path in paths for example in Shard(path).read(states=True)]
    assert all(example.target[example.forced - 1] == speech.languages["de"] for example in examples)
    assert all(example.target[example.forced + 1] >= speech.first_timestamp for example in examples)
    assert any(example.target[0] == speech.previous_text for example in examples)
    assert min(len(example.states) for example in examples) < 0.6 * POSITIONS


@pytest.mark.usefixtures("backend")
def test_an_engine_gives_the_drafter_the_states_that_it_was_trained_on(trained):
    """For a short window, the graphs are as confident of each draft as PyTorch is."""
    bundle, outcome = trained
    generator = backends.load(bundle)
    network = DrafterNetwork(TrainedDrafter.load(outcome.weights), torch.device("cpu"))
    drafter, keeper = Recorded(generator.runtime.drafters["model"]), StateKeeper()
    options = Options(block_size=1, language="de")
    generator.transcribe(sound(0.7), replace(options, drafter=drafter))
    with Generator.load(bundle, backend="cpu") as on_cpu:
        on_cpu.transcribe(sound(0.7), replace(options, drafter=keeper))
    tokens, forced, states = keeper.windows[0]
    masks = np.full(len(states), network.drafter.mask_token)
    source, targets = objective._encode(network, [Example(masks, np.array(tokens), states)])
    inputs = objective._with_blocks(network, targets, targets[:, :0])
    ids, probs = network.candidates(source, inputs, inputs.labels >= 0)
    assert len(states) < POSITIONS / 2
    drafts = zip(drafter.drafts, drafter.confidences, strict=True)
    compared = {
        len(path) - 1: (draft[0], own[0])
        for (_, path, draft), own in drafts
        if draft and path == tokens[: len(path)]
    }
    assert min(compared) >= forced
    for position, (token, confidence) in compared.items():
        assert confidence == pytest.approx(probs[position][ids[position] == token].max().item(), rel=0.01)


def test_a_better_sibling_is_kept_and_the_corpus_is_used_again(
    model, trained, folder, bundle_copy, monkeypatch
):
    bundle, work = (
        attach_drafter(bundle_copy(model.bundle), model.checkpoint).folder,
        trained[1].weights.parents[1],
    )
    monkeypatch.delattr(Shard, "write_ids")
    outcome = train_drafter(bundle, folder, options=replace(QUICK, epochs=0.01, work_dir=work))
    assert outcome.rival_tokens_per_pass > outcome.tokens_per_pass
    assert not outcome.attached


def test_held_out_recordings_and_their_copies_are_not_trained_on(folder, tmp_path, caplog):
    both = shutil.copytree(folder, tmp_path / "both")
    shutil.copytree(folder, both / "copies")
    recordings = Recordings.survey(InputFile.of(both), RATE // 5)
    passages = dict(recordings.passages(after=0))
    assert len({number // 1000 for number in passages}) == 18
    assert not any(
        window.tobytes() in each.tobytes() for window in recordings.held_out for each in passages.values()
    )
    assert "damaged.wav is left out" in caplog.text
    middle = next(number for number in passages if number + 1 in passages)
    assert list(dict(recordings.passages(after=middle))) == [number for number in passages if number > middle]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "too few different recordings"),
        (["--sources", __file__], "give a folder of recordings"),
        (["--own-encoder"], "Leave out --own-encoder"),
        (["--targets", __file__], "Leave out --targets"),
        (["--target-lang=de"], "is for models of text"),
    ],
)
def test_bad_input_is_refused_before_any_work(cli, model, tmp_path, flags, message):
    save_wav(tmp_path / "only.wav", sound(1))
    done = cli("train", model.bundle, *([] if "--sources" in flags else ["--sources", tmp_path]), *flags)
    assert done.exit_code == 1
    assert message in done.stderr
    assert not (tmp_path / "cache").exists()
