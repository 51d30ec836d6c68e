"""OpenAI's checkpoints on real recordings."""

import json
import subprocess
import sys
from functools import cache

import jiwer
import numpy as np
import psutil
import pytest
import torch
from transformers.models.whisper.english_normalizer import BasicTextNormalizer

from blockdraft import Generator, Options
from blockdraft.engines.tensorrt.build import build_engines
from blockdraft.export import attach_drafter
from blockdraft.speech.audio import RATE, Recording
from blockdraft.speech.whisper import Whisper
from tests import backends
from tests.doubles.cuda import Machine
from tests.drafters import tokens_per_pass
from tests.engines.test_tensorrt_build import build
from tests.speech.reference import features, generated, recording, with_timestamps
from tests.tiny_whisper import save_wav

pytestmark = pytest.mark.real

normalised = BasicTextNormalizer()


@cache
def clip(number):
    return Recording(recording(f"ljspeech/LJ001-{number:04}.flac")).peek(30 * RATE)


def transcripts():
    rows = map(json.loads, recording("transcripts.jsonl").read_text(encoding="utf-8").splitlines())
    return {row["audio"]: row["text"] for row in rows}


@pytest.fixture(scope="module")
def model(published):
    return published("openai/whisper-tiny", precision="fp32,fp16,int8")


def test_ids_with_and_without_timestamps_are_those_of_transformers(model):
    generator, sounds = model.generator, [clip(1), Recording(recording("librivox/de.mp3")).peek(12 * RATE)]
    results = generator.transcribe(sounds, Options(raw=True, drafter="int4", block_size=6))
    assert [result.token_ids for result in results] == [generated(model, each) for each in sounds]
    assert [result.language for result in results] == ["en", "de"]
    assert tokens_per_pass(results) > 3
    [request] = with_timestamps(generator, sounds[:1], Options(language="en", drafter="int4", block_size=6))
    assert request.sequence.output_ids(2) == generated(model, clip(1), return_timestamps=True, language="en")


def test_silence_and_noise_give_no_text_and_do_not_hide_speech(model):
    noise, time = np.random.default_rng(0).normal(0, 0.003, 20 * RATE), np.arange(20 * RATE) / RATE
    chords = sum(
        0.1 * np.sin(2 * np.pi * 220 * step * (1 + time // 1 % 3 / 4) * time) for step in (1, 1.25, 1.5)
    )
    sounds = [
        np.zeros(40 * RATE),
        noise,
        30 * noise,
        chords,
        np.concatenate([np.zeros(100 * RATE), clip(2), noise]),
    ]
    with Generator.load(model.bundle, precision="int8") as generator:
        *others, speech = generator.transcribe(sounds, Options(prompt="Printing"))
    assert [(result.text, result.error) for result in others] == [("", None)] * 4
    assert normalised(speech.text).split() == ["in", "being", "comparatively", "modern"]
    assert 99.5 < speech.segments[0].start < 100.3


def test_a_model_that_was_tuned_without_language_tokens_is_still_heard(model, monkeypatch):
    whisper, read = model.generator.speech.whisper, Whisper.opening

    def tuned(whisper, request):
        top = request.sequence.logprobs[0].top
        top.update(
            {token: logprob - 15 for token, logprob in top.items()} | {whisper.speech.no_timestamps: -1e-3}
        )
        return read(whisper, request)

    monkeypatch.setattr(Whisper, "opening", tuned)
    assert "comparatively modern" in model.generator.transcribe(clip(2))[0].text
    request = whisper.opening_request(whisper.source(clip(2), raw=True), Options())
    assert request.sequence.rules.ranges([0]).allow(whisper.speech.no_timestamps)


def test_word_times_are_near_those_of_transformers(model):
    [result] = model.generator.transcribe(clip(1), Options(raw=True, word_timestamps=True))
    with torch.inference_mode():
        theirs = model.model.generate(features(model.checkpoint, clip(1)), return_token_timestamps=True)
    pieces = model.tokenizer.convert_ids_to_tokens(theirs["sequences"][0])
    ends = theirs["token_timestamps"][0].tolist()  # Each token's time is that of its end.
    starts = [ends[index - 1] for index, piece in enumerate(pieces) if piece.startswith("Ġ")]
    errors = np.abs(np.subtract([word.start for word in result.segments[0].words], starts))
    assert np.median(errors) < 0.06


@pytest.mark.large
@pytest.mark.parametrize("name", ["tiny.en", "base", "small"])
def test_other_checkpoints_greedy_and_with_beams(published, name):
    model, sounds = published(f"openai/whisper-{name}"), [clip(2), clip(3)]
    with Generator.load(model.bundle) as generator:
        for beams in (1, 5):
            results = generator.transcribe(sounds, Options(raw=True, num_beams=beams))
            assert [each.token_ids for each in results] == [
                generated(model, each, num_beams=beams) for each in sounds
            ]


@pytest.mark.large
def test_onnx_runtime_gives_the_ids_of_transformers_and_the_fused_engines_transcript(model):
    sounds, path = [clip(2), clip(3)], recording("librivox/de.mp3")
    with Generator.load(model.bundle, backend="onnxruntime", precision="fp32") as generator:
        for beams in (1, 5):
            results = generator.transcribe(sounds, Options(raw=True, num_beams=beams))
            assert [each.token_ids for each in results] == [
                generated(model, each, num_beams=beams) for each in sounds
            ]
        assert generator.transcribe(path)[0].text == model.generator.transcribe(path)[0].text != ""


@pytest.mark.large
@pytest.mark.skipif(psutil.cpu_count() < 2, reason="two replicas need two CPUs")
def test_ray_transcribes_as_one_process_does(model):
    paths = [recording(f"ljspeech/LJ001-{number:04}.flac") for number in range(1, 5)]
    command = [sys.executable, "-m", "blockdraft", "transcribe", model.bundle, *paths]
    alone, spread = (
        subprocess.check_output([*command, *flags], encoding="utf-8") for flags in ([], ["--replicas=2"])
    )
    assert spread == alone
    assert "comparatively modern" in spread.splitlines()[1]


@pytest.mark.large
def test_tiny_drafts_for_base(published, bundle_copy):
    bundle = attach_drafter(bundle_copy(published("openai/whisper-base").bundle), "openai/whisper-tiny")
    with Generator(bundle) as generator:
        plain, drafted = (
            generator.transcribe(clip(1), Options(drafter=name, block_size=6)) for name in ("none", "model")
        )
    assert plain[0].token_ids == drafted[0].token_ids
    assert tokens_per_pass(drafted) > 2.5


@pytest.mark.large
def test_fp16_passes_its_probes_and_transcribes_on_the_double(model, tmp_path):
    with backends.simulated(Machine()):
        settings = {"backend": "tensorrt", "engine_dir": tmp_path}
        build_engines(model.bundle, max_batch_size=2, **settings)
        with Generator.load(model.bundle, **settings) as generator:
            [result] = generator.transcribe(clip(2), Options(word_timestamps=True))
    assert generator.precision == "fp16"
    assert result.text == model.generator.transcribe(clip(2))[0].text != ""


@pytest.mark.large
def test_it_compiles_with_tensorrt_rtx(model, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    assert build(model.bundle, tmp_path) == ["verifier-encoder-fp16", "verifier-decoder-fp16"]


@pytest.mark.large
def test_half_an_hour_takes_the_memory_of_four_minutes_and_loses_no_words(model, tmp_path):
    script = """
import sys
from blockdraft import Generator
generator = Generator.load(sys.argv[1], precision="int8", threads=1)
for path in sys.argv[2:]:
    print(generator.transcribe(path)[0].text)
    print(next(row.split()[1] for row in open("/proc/self/status") if row.startswith("VmHWM")))
"""
    joined = np.concatenate([clip(number) for number in range(1, 33)])
    paths = [save_wav(tmp_path / f"{count}.wav", np.tile(joined, count)) for count in (1, 8)]
    lines = subprocess.check_output(
        [sys.executable, "-c", script, model.bundle, *paths], text=True
    ).splitlines()
    assert int(lines[3]) < int(lines[1]) + 30_000  # Half an hour of samples would take 115 MB.
    reference = " ".join(text for name, text in transcripts().items() if name.startswith("ljspeech"))
    assert jiwer.wer(normalised(f"{reference} " * 8), normalised(lines[2])) < 0.11
    # The reference omits a clause. Each repeat is cut at other places, so the first stands in for it here.
    measures = jiwer.process_words(normalised(f"{lines[0]} " * 8), normalised(lines[2]))
    gaps = [each for each in measures.alignments[0] if each.type in ("insert", "delete")]
    assert (
        max(abs(gap.ref_end_idx - gap.ref_start_idx - gap.hyp_end_idx + gap.hyp_start_idx) for gap in gaps)
        <= 3
    )
