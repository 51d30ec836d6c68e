"""Files as people have them give the clean file's samples, or an error that names the cause."""

import io
from contextlib import closing

import av
import numpy as np
import pytest

from blockdraft.errors import InputError, SourceTooLongError
from blockdraft.speech.audio import RATE, Recording
from tests.tiny_whisper import save_wav

SECONDS = 6


def tone(rate, seconds=SECONDS):
    time = np.arange(rate * seconds) / rate
    return (0.4 * np.sin(2 * np.pi * (300 + 20 * time) * time)).astype(np.float32)


def encode(path, codec, rate=44_100, layout="stereo", *, video=False, sound=True, **options):
    with av.open(str(path), "w", options=options) as container:
        if video:
            pictures = container.add_stream("mpeg4", 1, width=16, height=16)
        if sound:
            stream = container.add_stream(codec, rate, layout=layout)
            planes = np.tile(tone(rate), (av.AudioLayout(layout).nb_channels, 1))
            frame = av.AudioFrame.from_ndarray(planes, "fltp", layout)
            frame.sample_rate, frame.pts = rate, 0
            container.mux([*stream.encode(frame), *stream.encode()])
        if video:
            container.mux([*pictures.encode(av.VideoFrame(16, 16, "yuv420p")), *pictures.encode()])
    return path


def read(audio, max_seconds=None):
    with closing(Recording(audio, max_seconds)) as recording:
        return recording.peek(100 * RATE)


def assert_is_the_tone(samples):
    """Codecs delay the sound a little, so spectra are compared."""
    assert abs(len(samples) - SECONDS * RATE) < 0.2 * RATE
    ours, clean = (
        np.abs(np.fft.rfft(each, 2**17))[:8192].reshape(-1, 64).mean(1) for each in (samples, tone(RATE))
    )
    assert np.linalg.norm(ours - clean) < 0.3 * np.linalg.norm(clean)


@pytest.mark.parametrize(
    ("name", "codec", "settings"),
    [
        ("a.wav", "pcm_s16le", {"rate": 8000, "layout": "mono"}),
        ("a.wav", "pcm_mulaw", {"rate": 8000}),
        ("a.wav", "pcm_u8", {"rate": 11_025}),
        ("a.wav", "pcm_f32le", {"rate": 96_000, "layout": "7.1"}),
        ("a.aiff", "pcm_s24be", {"layout": "quad"}),
        ("a.flac", "flac", {"layout": "5.1"}),
        ("a.mp3", "libmp3lame", {}),
        ("a.m4a", "aac", {}),
        ("a.opus", "libopus", {"rate": 48_000}),
        ("a.webm", "libopus", {"rate": 48_000, "live": "1"}),  # A browser's recording states no length.
        ("a.mp4", "aac", {"video": True}),
        ("a.mkv", "ac3", {"video": True, "rate": 48_000}),
    ],
)
def test_formats_rates_and_channels(tmp_path, name, codec, settings):
    path = encode(tmp_path / name, codec, **settings)
    assert_is_the_tone(samples := read(path))
    np.testing.assert_array_equal(read(path.read_bytes()), samples)


@pytest.mark.parametrize("name", ["A.WAV", "no suffix", "wrong.mp3", "http:x.wav", "a%03d.wav", "été |.txt"])
def test_a_name_is_only_a_name(tmp_path, name):
    assert_is_the_tone(read(save_wav(tmp_path / name, tone(RATE))))


@pytest.mark.parametrize("channels", [3, 9, 16])
def test_channels_without_a_layout_are_all_heard(tmp_path, channels):
    samples = np.zeros((SECONDS * RATE, channels), np.float32)
    samples[:, -1] = tone(RATE)
    assert_is_the_tone(channels * read(save_wav(tmp_path / "a.wav", samples)))


def test_channels_in_opposite_phase_do_not_cancel(tmp_path):
    samples = np.stack([tone(RATE), -tone(RATE)], 1)
    assert_is_the_tone(read(save_wav(tmp_path / "a.wav", samples)))
    assert_is_the_tone(read(samples))


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4"])
def test_sound_keeps_its_place_in_a_video_that_has_gaps(tmp_path, name):
    with av.open(str(tmp_path / name), "w") as container:
        pictures, stream = (
            container.add_stream("mpeg4", 1, width=16, height=16),
            container.add_stream("aac", RATE, layout="mono"),
        )
        container.mux([*pictures.encode(av.VideoFrame(16, 16, "yuv420p")), *pictures.encode()])
        frame = av.AudioFrame.from_ndarray(tone(RATE)[None], "fltp", "mono")
        frame.sample_rate, frame.pts = RATE, 0
        for packet in (*stream.encode(frame), *stream.encode()):
            packet.pts = packet.dts = packet.pts + RATE * (2 if packet.pts < 3 * RATE else 7)
            container.mux(packet)
    seconds = read(tmp_path / name)[: 13 * RATE].reshape(13, RATE)
    assert np.flatnonzero(seconds.std(1) > 0.2).tolist() == [2, 3, 4, 10, 11, 12]


def test_a_pipe_and_files_that_were_joined(tmp_path):
    first, second = (
        encode(tmp_path / f"{rate}.mp3", "libmp3lame", rate, write_xing="0") for rate in (44_100, 22_050)
    )

    class Pipe:
        read = io.BytesIO(first.read_bytes() + second.read_bytes()).read

    for half in np.array_split(read(Pipe()), 2):
        assert_is_the_tone(half)


def test_arrays():
    clean = tone(RATE)
    for array in (
        clean.astype(float),
        (clean * 32768).astype(np.int16),
        np.stack([clean] * 2),
        np.stack([clean] * 2, 1),
    ):
        np.testing.assert_allclose(read(array), clean, atol=1e-4)
    for array, message in [
        (np.zeros(0), "empty"),
        (np.zeros((0, 2)), "empty"),
        (np.zeros((80, 3000)), "shape"),
        (np.zeros(5, np.int64), "int64"),
        (np.array([0, np.nan]), "not numbers"),
        (clean * 32768, "outside -1 to 1"),
        (clean * 300, "outside -1 to 1"),
        ([0.1, 0.2], "of type list"),
    ]:
        with pytest.raises(InputError, match=message):
            read(array)


def test_bad_files(tmp_path, capfd):
    flac = encode(tmp_path / "a.flac", "flac").read_bytes()
    m4a = encode(tmp_path / "a.m4a", "aac", movflags="faststart").read_bytes()
    (tmp_path / "nothing.mp3").touch()
    for audio, message in [
        (tmp_path / "missing.wav", "No such file"),
        (tmp_path, "Is a directory"),
        ("a\0.wav", "cannot be read"),
        (b"", "empty"),
        (tmp_path / "nothing.mp3", "empty"),
        (b"Minutes of the meeting.\n" * 100, "not audio"),
        (save_wav(tmp_path / "empty.wav", np.zeros(0)), "empty"),
        (encode(tmp_path / "mute.mp4", None, video=True, sound=False), "no sound"),
        (flac[: len(flac) // 2], "damaged"),
        (m4a[: len(m4a) // 2], "damaged"),
    ]:
        with pytest.raises(InputError, match=message):
            read(audio)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(("name", "codec"), [("a.mp3", "libmp3lame"), ("a.webm", "libopus")])
def test_a_file_whose_length_may_be_an_estimate_is_only_suspected(tiny, tmp_path, name, codec):
    content = encode(tmp_path / name, codec, 48_000).read_bytes()
    whole, half = tiny("whisper").generator.transcribe([content, content[: len(content) // 2]])
    assert ("damaged" in whole.warning_kinds, "damaged" in half.warning_kinds, half.error) == (
        False,
        True,
        None,
    )


def test_a_wav_that_was_streamed_has_no_true_length_in_its_header(tmp_path):
    wav = save_wav(tmp_path / "a.wav", tone(RATE)).read_bytes()
    for size in (b"\xff\xff\xff\xff", b"\0\0\0\0", b"\0\xf0\xff\x7f"):
        assert_is_the_tone(read(wav[:40] + size + wav[44:]))


def test_seeded_damage_gives_samples_or_a_clear_error(tmp_path):
    random, outcomes = np.random.default_rng(0), set()
    for name, codec in ("a.wav", "pcm_s16le"), ("a.mp3", "libmp3lame"), ("a.m4a", "aac"), ("a.flac", "flac"):
        clean = np.fromfile(encode(tmp_path / name, codec, 8000, "mono"), np.uint8)
        for reach in [60, len(clean)] * 15:
            content = clean.copy()
            content[random.integers(0, reach, 6)] = random.integers(0, 256, 6)
            try:
                outcomes.add(bool(np.isfinite(read(content.tobytes(), 60)).all()))
            except InputError:
                outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_a_playlist_opens_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_wav(tmp_path / "secret.wav", tone(RATE))
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile secret.wav\n")
    with av.open("list.wav") as container:  # So FFmpeg would follow it.
        assert next(container.decode(audio=0))
    with pytest.raises(InputError, match="not audio"):
        read("list.wav")


def test_a_limit_on_length_and_reading_a_little_at_a_time(tmp_path):
    path = save_wav(tmp_path / "a.wav", tone(RATE, 60))
    for audio in (path, tone(RATE), encode(tmp_path / "a.webm", "libopus", 48_000, live="1")):
        with pytest.raises(SourceTooLongError, match="limit of 5 s"):
            read(audio, 5)
    with path.open("rb") as file, closing(Recording(file)) as recording:
        pieces = [recording.peek(1000)]
        assert (recording.seconds, file.tell() < path.stat().st_size / 4) == (60, True)
        while len(pieces[-1]):
            recording.skip(len(pieces[-1]))
            pieces.append(recording.peek(77_777))
    np.testing.assert_array_equal(np.concatenate(pieces), read(path))
