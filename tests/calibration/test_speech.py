"""`calibrate` on recordings."""

import json

import numpy as np
import pytest

from blockdraft import Options
from blockdraft.bundle.folder import Bundle
from blockdraft.calibration import CalibrationOptions, search
from blockdraft.calibration.quality import METRICS
from blockdraft.calibration.samples import Sample, read_recordings
from blockdraft.calibration.trials import Run
from blockdraft.export.precision.instrumented import decoded_examples
from blockdraft.export.precision.low_precision import CONVOLUTIONS
from blockdraft.files.input_file import InputFile
from blockdraft.results import Result
from blockdraft.speech.whisper import Whisper
from tests.tiny_whisper import RATE, save_wav, sound
from tests.training.hearing import hears_speech  # noqa: F401

QUICK = ("--minutes=0.005", "--threads=1")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its `sounds` are 20 recordings of one window, one of two windows, and a damaged one."""
    (sounds := tmp_path_factory.mktemp("samples") / "sounds").mkdir()
    for seed in range(21):
        save_wav(sounds / f"{seed}.wav", sound(1 if seed else 3, seed))
    (sounds / "damaged.wav").write_bytes(b"RIFF")
    return sounds.parent


def test_every_precision_is_tuned_and_scored_by_wer(cli, tiny, bundle_copy, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "MIN_SPEED_UP", 0)
    model = tiny("whisper", max_length=10)
    bundle, report = bundle_copy(model.bundle), tmp_path / "report.html"
    flags = ("--precision=fp32,fp16,int8", "--max-quality-loss=100", "--report", report, "--json", *QUICK)
    done = cli("calibrate", bundle, "--samples", folder / "sounds", "--checkpoint", model.checkpoint, *flags)
    assert "damaged.wav is left out" in done.stderr
    findings, calibration = json.loads(done.stdout), Bundle.open(bundle).manifest.calibration
    assert [entry["precision"] for entry in findings["precisions"]] == ["fp32", "fp16", "int8", "int8-qdq"]
    assert findings["precisions"][0]["scores"] == {"wer": 0}
    assert all(entry["token_agreement"] > 0.8 for entry in findings["precisions"])
    for precision in ("int8", "int8-qdq"):
        assert set(CONVOLUTIONS) <= set(calibration.tunings[precision].unquantised)
    assert calibration.tunings["int8-qdq"].peaks
    assert [setup.precision for setup, _ in calibration.costs] == ["fp32", "int8"]
    assert calibration.presets["fast"].metric == "wer"
    assert "WER loss" in report.read_text()
    assert any(output["spans"] for output in findings["drafting"][0]["outputs"])
    assert cli("bench", bundle, "-i", folder / "sounds/1.wav", "--preset=fast", "--threads=1").exit_code == 0


def test_a_sample_is_a_window_unless_it_has_a_reference(folder, caplog):
    def read(name, content, references=None):
        (folder / name).write_text(content)
        samples = read_recordings(InputFile.of(folder / name), references, 2 * RATE)
        return {(sample.source, sample.reference, len(sample.audio) > 2 * RATE) for sample in samples}, len(
            samples
        )

    assert read("plain.csv", "audio,speaker\nsounds/0.wav,A\n") == ({("sounds/0.wav", None, False)}, 2)
    save_wav(folder / "long.wav", sound(25))
    rows = {"sounds/0.wav": "Yes.", "sounds/1.wav": "", "missing.wav": "No.", "long.wav": "Maybe."}
    lines = "".join(json.dumps({"audio": name, "text": text}) + "\n" for name, text in rows.items())
    assert read("scored.jsonl", lines) == ({("sounds/0.wav", "Yes.", True)}, 1)
    for cause in ("It has no reference", "The file cannot be read", "It lasts over about 20 s"):
        assert f".wav is left out: {cause}" in caplog.text


@pytest.mark.parametrize(
    ("output", "reference", "rate"),
    [
        ("dont Stop, me", "Don't stop me now!", 25),
        ("我们去北京", "我们在北京。", 20),
        ("नमस्ते दुनिया", "नमस्ते दोस्त", 50),
        ("", "two words", 100),
        ("", "", 0),
    ],
)
def test_wer_counts_words_or_else_characters_without_case_and_punctuation(output, reference, rate):
    assert METRICS["wer"]([output], [reference]) == pytest.approx(rate)


def test_a_setting_that_raises_wer_is_not_chosen(tiny, monkeypatch):
    """Higher tau is faster here, and above 1 it changes a word in four."""

    def fake_runs(generator, part, settings, seconds, min_items):
        results = {tau: Result(text="a b c " + "dx"[tau > 1], finish_reason="stop") for _, tau in settings}
        return {(beta, tau): Run([results[tau]] * len(part), 1 / (1 + tau)) for beta, tau in settings}

    monkeypatch.setattr(search, "run_interleaved", fake_runs)
    samples, options = [Sample("", "a b c d", np.zeros(1))] * 20, CalibrationOptions(max_quality_loss=1)
    found = search.search_relaxation(tiny("whisper").generator, samples, "wer", options, 1)
    assert found.chosen.tau == 1
    assert found.searched[-1].loss == 25


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("whisper", [], "has no sound that can be used"),
        ("whisper", ["--target-lang=de"], "is for models of text"),
        ("t5", ["--language=de"], "is for models of speech"),
    ],
)
def test_refusals(cli, tiny, family, flags, message):
    done = cli("calibrate", tiny(family).bundle, "--samples", __file__, *flags)
    assert done.exit_code == 1
    assert message in done.stderr


@pytest.mark.parametrize("raw", [False, True])
def test_an_example_has_the_features_that_were_decoded(tiny, monkeypatch, raw):
    generator, decoded, source = tiny("whisper").generator, [], Whisper.source

    def watched(whisper, samples, **padding):
        decoded.append(own := source(whisper, samples, **padding))
        return own

    monkeypatch.setattr(Whisper, "source", watched)
    [(example, _)] = decoded_examples(generator, [sound(1)], Options(raw=raw))
    assert (example.features == decoded[0].features).all()
