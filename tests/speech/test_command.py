"""`blockdraft transcribe`, and the files that it writes."""

import json
import subprocess
import sys

import av
import psutil
import pytest

from blockdraft import Options
from blockdraft.results import SpeechSegment
from blockdraft.speech.subtitles import document
from tests.tiny_whisper import save_wav, sound


@pytest.fixture
def run(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("blockdraft.speech.checks.opens_as_speech", lambda opening: True)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in/sub").mkdir(parents=True)
    for seed, name in enumerate(["a.wav", "sub/a.WAV", "z.wav"]):
        save_wav(tmp_path / "in" / name, sound(2 - seed / 2, seed))
    (tmp_path / "in/notes.txt").write_text("This is no recording.")
    (tmp_path / "in/._a.wav").write_text("Nor is this.")
    return lambda *arguments, **more: cli("transcribe", tiny("whisper").bundle, *arguments, **more)


def test_line_n_answers_recording_n_and_a_bad_one_harms_no_other(run, tiny, tmp_path):
    (tmp_path / "in/b.mp3").write_bytes(b"")
    names = ["in/a.wav", "in/b.mp3", "in/sub/a.WAV", "in/z.wav"]
    results = tiny("whisper").generator.transcribe(names)
    done = run("in")
    assert done.exit_code == 1
    assert done.stdout.split("\n") == [*(" ".join(each.text.splitlines()) for each in results), ""]
    assert "in/b.mp3: The file is empty" in done.stderr
    rows = [json.loads(line) for line in run("in", "--format=json").stdout.splitlines()]
    assert [row["file"] for row in rows] == names
    assert ["error" in row for row in rows] == [False, True, False, False]
    assert rows[0].keys() >= {"text", "language", "segments", "token_ids", "verifier_passes", "warnings"}
    assert (
        rows[0]["segments"]
        == [{"start": s.start, "end": s.end, "text": s.text} for s in results[0].segments]
        != []
    )


def test_flags_and_standard_input(run, tiny, tmp_path):
    flags = "--raw", "--language=de", "--translate", "--prompt=Ferry", "--num-beams=2", "--word-timestamps"
    row = json.loads(run("-", "--format=json", *flags, stdin=(tmp_path / "in/a.wav").read_bytes()).stdout)
    options = Options(raw=True, language="de", translate=True, prompt="Ferry", num_beams=2)
    assert row["token_ids"] == tiny("whisper").generator.transcribe("in/a.wav", options)[0].token_ids
    assert row["segments"][0]["words"][0].keys() == {"start", "end", "text"}


def test_each_recording_gets_its_own_subtitles(run, tmp_path):
    save_wav(tmp_path / "in/z.flac", sound(1))
    assert "Give -o a folder" in run("in", "--format=srt").stderr
    assert run("in", "--format=srt", "-o", "out").exit_code == 0
    written = sorted(str(path.relative_to(tmp_path / "out")) for path in tmp_path.glob("out/**/*.srt"))
    assert written == ["a.srt", "sub/a.srt", "z.flac.srt", "z.wav.srt"]
    assert (tmp_path / "out/z.wav.srt").read_text() == run("in/z.wav", "--format=srt").stdout
    run("in/a.wav", "-o", "a.vtt")
    assert (tmp_path / "a.vtt").read_text().startswith("WEBVTT\n\n00:00:0")


def test_nothing_is_lost_by_a_slip_or_a_failure(run, tmp_path):
    (kept := tmp_path / "kept.txt").write_text("Earlier work.")
    (tmp_path / "recording").write_bytes(sound := (tmp_path / "in/z.wav").read_bytes())
    assert "--overwrite" in run("in/a.wav", "-o", kept).stderr
    assert "No such file" in run("missing.wav", "-o", kept, "--overwrite").stderr
    assert "There is no --language" in run("in/a.wav", "-o", kept, "--overwrite", "--language=xx").stderr
    assert kept.read_text() == "Earlier work."
    assert "named like a recording" in run("in/a.wav", "-o", "in/z.wav", "--overwrite").stderr
    assert "overwrite the input" in run("recording", "-o", "recording", "--overwrite").stderr
    assert (tmp_path / "in/z.wav").read_bytes() == (tmp_path / "recording").read_bytes() == sound
    assert run("in/a.wav", "-o", kept, "--overwrite").exit_code == 0
    assert kept.read_text() == run("in/a.wav").stdout


@pytest.mark.parametrize("format", ["srt", "vtt"])
def test_ffmpeg_reads_the_subtitles_with_their_text_as_text(tmp_path, format):
    texts = ["a <b>c</b> & d", "1\n\n00:00:01,000 --> 00:00:02,000", "Ende."]
    starts = [0, 59.9996, 7261.5]
    segments = [
        SpeechSegment(start=start, end=start + 1.25, text=text, token_ids=[], drafted=[])
        for start, text in zip(starts, texts, strict=True)
    ]
    (path := tmp_path / f"a.{format}").write_text(document(segments, format), encoding="utf-8")
    with av.open(str(path)) as container:
        cues = [
            (packet.pts, packet.duration, packet.decode()[0].ass)
            for packet in container.demux()
            if packet.size
        ]
    assert [cue[:2] for cue in cues] == [(0, 1250), (60_000, 1250), (7_261_500, 1250)]
    shown = [cue[2].decode().replace("\u2060", "").split(",", 8)[-1] for cue in cues]
    assert shown == [" ".join(text.split()) for text in texts]


@pytest.mark.large
@pytest.mark.skipif(psutil.cpu_count() < 2, reason="two replicas need two CPUs")
def test_ray_spreads_recordings_and_keeps_their_order(run, tiny, tmp_path):
    (tmp_path / "in/b.mp3").write_bytes(b"")
    command = [sys.executable, "-m", "blockdraft", "transcribe", tiny("whisper").bundle, "in", "--raw"]
    done = subprocess.run([*command, "--replicas=2"], capture_output=True, encoding="utf-8")
    assert (done.returncode, done.stdout) == (1, run("in", "--raw").stdout)
    assert len(set(done.stdout.splitlines())) == 4
