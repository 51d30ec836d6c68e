"""`check`, `bench`, `info`, `report` and the advice, for a Whisper."""

import json
import shutil

import pytest

from blockdraft.bundle.folder import Bundle
from blockdraft.cli.advice import after_bench, after_export
from blockdraft.speech.whisper import Whisper
from tests.backends import simulated
from tests.doubles.cuda import Machine
from tests.tiny import edit_json
from tests.tiny_whisper import save_wav, save_whisper, sound
from tests.training.hearing import hears_speech  # noqa: F401


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("whisper")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds three windows, in two recordings."""
    folder = tmp_path_factory.mktemp("recordings")
    save_wav(folder / "a.wav", sound(1.5, seed=1))
    save_wav(folder / "b.wav", sound(3, seed=2))
    return folder


@pytest.fixture
def with_damaged(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "recordings")
    (copy / "a0.mp3").write_bytes(b"not a sound")
    return copy


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--num-beams=3", "--language=de"],
        ["--translate", "--prompt=the ferry", "--max-new-tokens=500"],
        ["--temperature=0.8", "--bad-word=the", "--batch-size=2"],
    ],
)
def test_check_matches_each_window(cli, model, folder, flags):
    done = cli("check", model.bundle, "-i", folder, *flags)
    assert done.stdout.startswith("3 of 3 inputs match"), done.output
    assert done.exit_code == 0


def test_check_has_its_own_sounds_and_looks_for_overflow(cli, tiny):
    done = cli("check", tiny("whisper", precision="fp32,fp16").bundle, "--precision=fp16")
    assert "No overflow" in done.stdout
    assert "of 2 inputs match" in done.stdout
    assert done.exit_code == 0


@pytest.mark.parametrize(
    ("flags", "message"), [([], "output token"), (["--num-beams=2"], "hypothesis 1 is another")]
)
def test_check_names_a_window_that_differs(cli, model, folder, tmp_path, flags, message):
    other = save_whisper(tmp_path / "other", seed=1)
    done = cli("check", model.bundle, folder / "b.wav", "--checkpoint", other, "--language=en", *flags)
    assert f"b.wav, window 2 (drafter auto, batch 8): {message}" in done.stdout
    assert done.exit_code == 1


def test_check_notices_a_wrong_language(cli, model, folder, monkeypatch):
    opening = Whisper.opening

    def misheard(whisper, request):
        right = opening(whisper, request)
        return right._replace(language="de" if right.language == "en" else "en")

    monkeypatch.setattr(Whisper, "opening", misheard)
    done = cli("check", model.bundle, folder / "a.wav")
    assert "window 1 (language): it is" in done.stdout
    assert done.exit_code == 1


def test_check_takes_a_checkpoint_whose_generation_config_lacks_the_languages(cli, model, folder, tmp_path):
    checkpoint = shutil.copytree(model.checkpoint, tmp_path / "checkpoint")
    edit_json(checkpoint / "generation_config.json", lang_to_id=None, task_to_id=None)
    assert cli("check", model.bundle, folder / "a.wav", "--checkpoint", checkpoint).exit_code == 0


def test_check_goes_on_past_a_damaged_recording_up_to_its_limit(cli, model, with_damaged):
    done = cli("check", model.bundle, with_damaged, "--limit=2")
    assert "a0.mp3 (input): The file is empty, damaged or not audio" in done.stdout
    assert "2 of 2 inputs match" in done.stdout
    assert done.exit_code == 1


def test_bench_leaves_out_a_damaged_recording(cli, model, with_damaged):
    done = cli("bench", model.bundle, "-i", with_damaged, "--json", "--drafter=int4", "--block-size=4")
    figures = json.loads(done.stdout)
    assert figures["identical"] == figures["inputs"] == 2
    assert figures["drafted"]["tokens_per_pass"] > figures["plain"]["tokens_per_pass"]
    assert done.stderr.count("a0.mp3: The file is empty") == 1


@pytest.mark.parametrize(
    ("family", "command", "message"),
    [
        ("whisper", ["check", __file__], "no sound to check"),
        ("whisper", ["check", "--truncate"], "is for models of text"),
        ("whisper", ["bench", "-i", __file__], "no speech to time"),
        ("t5", ["check", "--language=de"], "is for models of speech"),
        ("t5", ["check", __file__], "looks like a file"),
    ],
)
def test_refusals(cli, tiny, family, command, message):
    done = cli(command[0], tiny(family).bundle, *command[1:])
    assert done.exit_code != 0
    assert message in done.stderr


def test_info_describes_what_it_hears(cli, tiny):
    printed = cli("info", tiny("whisper", suppress_tokens=list(range(30))).bundle).stdout
    for part in (
        "windows of 2 s, as 80 mel bins",
        "de en es zh",
        "language detected",
        "suppressed (30 entries)",
    ):
        assert part in printed


def test_report_tests_a_gpu_with_its_own_sounds_and_a_cpu_with_given_ones(cli, tiny, bundle_copy, folder):
    bundle = bundle_copy(tiny("whisper", precision="fp32,fp16").bundle)
    with simulated(Machine()):
        printed = cli("report", bundle, "--backend=tensorrt").stdout
    assert printed.count(": matches") == 4, printed
    assert "FAILED" not in printed, printed
    assert "with 1 of 1 equal" in cli("report", bundle, "--backend=cpu", "-i", folder, "--limit=1").stdout


def test_the_advice_names_no_training_since_the_4_bit_drafter_is_better(model):
    manifest = Bundle.open(model.bundle).manifest
    assert after_export("b", manifest) == after_bench("b", manifest, 1.2, 1) == []
