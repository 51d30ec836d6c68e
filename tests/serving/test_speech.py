"""A Whisper behind OpenAI's audio routes, alone and beside models of text."""

import io
import json
import os
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest

from benchmarks.load import serving
from benchmarks.workload import shared_folder
from blockdraft import Options
from blockdraft.serving.exchange import Exchange
from blockdraft.speech.subtitles import document
from blockdraft.speech.whisper import Whisper
from tests.servers import clients, eventually, exchange, posted, running, wav_bytes
from tests.serving.conftest import RAW, TEXT
from tests.serving.protocols.test_exchange import PROTOCOLS
from tests.serving.test_models import completed, copy_over
from tests.serving.test_serving import metrics
from tests.tiny_whisper import RATE, sound

ROUTE, MAX_BYTES, MAX_SECONDS = "/v1/audio/transcriptions", 1_500_000, 6
SHORT, LONG = wav_bytes(sound(1)), wav_bytes(sound(4.5))
LIMITS = {"max_upload_bytes": MAX_BYTES, "max_audio_seconds": MAX_SECONDS}


@pytest.fixture(scope="module")
def site(whisper):
    with running(whisper, **LIMITS) as site:
        yield site


@pytest.fixture(scope="module")
def mixed(whisper, bundles):
    """Each of these defaults suits only one of the two models."""
    options = Options(raw=True, language="de", truncate=True)
    with running(whisper, bundles["en-de"], options=options) as site:
        yield site


@pytest.fixture(scope="module")
def expected(site):
    [transcript] = site.generator.transcribe(LONG)
    assert len(transcript.segments) > 1
    return transcript


@pytest.fixture
def spooled(monkeypatch):
    """This lists the temporary files that the server makes."""
    files = []

    def noted(**settings):
        files.append(tempfile.SpooledTemporaryFile(**settings))  # noqa: SIM115
        return files[-1]

    monkeypatch.setattr("starlette.formparsers.SpooledTemporaryFile", noted)
    return files


def transcribed(client, audio=LONG, model="whisper-1", **fields):
    return client.audio.transcriptions.create(model=model, file=audio, **fields)


def post(site, audio=SHORT, **fields):
    return site.http.post(ROUTE, files={"file": audio}, data=fields)


def form(audio=SHORT, **fields):
    """Return a form's body, and its headers."""
    request = httpx.Request("POST", ROUTE, files={"file": audio}, data=fields)
    return request.read(), {"Content-Type": request.headers["content-type"]}


def connect(site, request):
    (connection := socket.create_connection(("127.0.0.1", site.port))).sendall(request)
    return connection


def error_of(response):
    error = response.json()["error"]
    return response.status_code, error["param"], error["message"]


def test_each_format_holds_the_librarys_transcript(site, expected):
    plain = transcribed(site.client)
    assert (plain.text, plain.usage.seconds, plain.warnings) == (expected.text, 4.5, expected.warnings)
    assert transcribed(site.client, response_format="text") == f"{expected.text}\n"
    for format in ("srt", "vtt"):
        assert transcribed(site.client, response_format=format) == document(expected.segments, format)
    verbose = transcribed(site.client, response_format="verbose_json")
    type(verbose).model_validate(verbose.to_dict())
    assert [(each.start, each.end, each.text, each.tokens) for each in verbose.segments] == [
        (each.start, each.end, each.text, each.token_ids) for each in expected.segments
    ]
    assert verbose.duration == 4.5
    assert verbose.words is None


def test_words_have_their_times(site):
    [own] = site.generator.transcribe(SHORT, Options(word_timestamps=True, language="de"))
    fields = {"response_format": "verbose_json", "timestamp_granularities": ["word", "segment"]}
    verbose = transcribed(site.client, SHORT, language="de", **fields)
    words = [(text.strip(), start, end) for each in own.segments for start, end, text in each.words]
    assert [(each.word, each.start, each.end) for each in verbose.words] == words != []
    assert verbose.language == "german"


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"language": "zh"}, {"language": "zh"}),
        ({"prompt": "1984"}, {"prompt": "1984"}),
        ({"temperature": 0.9, "extra_body": {"seed": 3}}, {"temperature": 0.9, "seed": 3}),
        ({"extra_body": {"num_beams": 3}}, {"num_beams": 3}),
        ({"extra_body": {"max_tokens": 3}}, {"max_new_tokens": 3}),
    ],
)
def test_a_field_sets_its_option(mixed, fields, options):
    default, changed = (
        mixed.generator.transcribe(SHORT, Options(**{"raw": True, "language": "de"} | each))[0].text
        for each in ({}, options)
    )
    assert transcribed(mixed.client, SHORT, **fields).text == changed != default


def test_a_translation_has_the_other_task(mixed):
    [own] = mixed.generator.transcribe(SHORT, Options(raw=True, language="de", translate=True))
    answer = mixed.client.audio.translations.create(
        model="bundle", file=SHORT, response_format="verbose_json"
    )
    assert answer.text == own.text != transcribed(mixed.client, SHORT).text
    assert answer.language == "english"


def test_a_model_of_english_alone_does_not_translate(tiny):
    with running(tiny("whisper", multilingual=False).bundle) as site:
        assert site.client.models.retrieve("whisper-1").languages == ["en"]
        with pytest.raises(openai.BadRequestError, match=f"only English. Use {ROUTE}"):
            site.client.audio.translations.create(model="whisper-1", file=SHORT)


def test_a_streams_deltas_join_to_its_text(site, expected):
    *deltas, done = transcribed(site.client, stream=True)
    assert {event.type for event in deltas} == {"transcript.text.delta"}
    assert len(deltas) > 1
    assert done.type == "transcript.text.done"
    assert "".join(event.delta for event in deltas) == done.text == expected.text


def test_a_live_stream_has_progress_spans_and_subtitles(site, expected):
    fields = {"response_format": "verbose_json", "extra_body": {"live": True, "spans": True}}
    *events, done = transcribed(site.client, stream=True, **fields)
    tentative = [event for event in events if event.type == "transcript.text.tentative"]
    progress = [event.progress for event in tentative]
    assert progress == sorted(progress)
    assert progress[0] < progress[-1] == 1
    assert "".join(span["text"] for span in done.spans) == expected.text
    assert done.srt == document(expected.segments, "srt")


def test_silence_gives_no_text(site):
    silence = wav_bytes(np.zeros(RATE))
    verbose = transcribed(site.client, silence, response_format="verbose_json")
    assert (verbose.text, verbose.segments, verbose.language) == ("", [], "")
    assert [event.text for event in transcribed(site.client, silence, stream=True)] == [""]


@pytest.mark.parametrize(
    ("field", "value", "others"),
    [
        ("response_format", "diarized_json", {}),
        ("timestamp_granularities[]", "word", {}),
        ("timestamp_granularities[]", "letter", {"response_format": "verbose_json"}),
        ("stream", "true", {"response_format": "srt"}),
        ("spans", "true", {"response_format": "text"}),
        ("live", "true", {}),
        ("include[]", "logprobs", {}),
        ("keywords[]", "ferry", {}),
        ("known_speaker_names[]", "Ann", {}),
        ("language", "klingon", {}),
        ("prompt", "word " * 500, {}),
        ("temperature", "-1", {}),
        ("max_tokens", "99999999", {}),
        ("target_lang", "de", {}),
        ("logprobs", "true", {}),
        ("n", "2", {}),
        ("stop", "a", {}),
        ("translate", "true", {}),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_its_name(site, field, value, others):
    status, param, message = error_of(post(site, **{field: value} | others))
    assert (status, param) == (400, field.removesuffix("[]"))
    assert param in message


def test_a_bad_form_or_file_is_refused_and_not_logged(site, spooled, caplog):
    body, headers = form()
    refusals = {
        "not a multipart form": site.http.post(ROUTE, json={"file": "talk.wav"}),
        "before its last boundary": site.http.post(ROUTE, content=body[:-500], headers=headers),
        "no `file`": site.http.post(ROUTE, files={"audio": SHORT}, data={"file": "talk.wav"}),
        "Invalid multipart": site.http.post(
            ROUTE, content=body.replace(b"Content-", b"secret "), headers=headers
        ),
        "Too many files": site.http.post(ROUTE, files=[("file", SHORT)] * 2),
        "maximum size": post(site, prompt="a" * 20_000),
        "empty, damaged": post(site, b""),
        "not audio": post(site, b"secret", stream="true"),
    }
    assert [each.status_code for each in refusals.values()] == [415] + [400] * 7
    assert [cause for cause, each in refusals.items() if cause not in error_of(each)[2]] == []
    assert {file.closed for file in spooled} == {True}
    assert caplog.text == ""


def test_an_upload_over_a_limit_is_refused_before_the_model_runs(site, spooled, monkeypatch):
    monkeypatch.delattr(type(site.generator.speech), "submission")
    body, headers = form(bytes(MAX_BYTES))
    status, answer = exchange(site.port, posted(ROUTE, b"", **headers | {"Content-Length": len(body)}))
    assert (status, spooled) == (413, [])
    assert f"{MAX_BYTES:,} bytes" in answer.decode()
    chunked = site.http.post(ROUTE, content=iter([body]), headers=headers)
    assert chunked.content == answer
    status, _, message = error_of(post(site, wav_bytes(sound(MAX_SECONDS + 0.1)), stream="true"))
    assert status == 413
    assert f"limit of {MAX_SECONDS} s" in message
    assert [file.closed for file in spooled] == [True, True]


def test_a_raw_recording_over_a_window_and_a_strict_warning_are_refused(site):
    assert error_of(post(site, LONG, raw="true", stream="true"))[:2] == (413, "file")
    status, _, message = error_of(post(site, strict="true"))
    assert status == 422
    assert "unsure" in message


def test_open_uploads_share_their_room_lie_on_disk_and_are_deleted(site, spooled):
    body, headers = form(bytes(MAX_BYTES - len(form(b"")[0])))
    request = posted(ROUTE, body, **headers)
    senders = [connect(site, request[:-1000])]
    senders += [connect(site, request[: -len(body)]) for _ in range(15)]
    eventually(lambda: site.service.requests == 16 and spooled and spooled[0].name is not None)
    assert os.fstat(spooled[0].name).st_nlink == 0
    status, _, message = error_of(post(site))
    assert status == 429
    assert f"{16 * MAX_BYTES:,} bytes of uploads" in message
    for sender in senders:
        sender.close()
    eventually(lambda: not site.service.requests)
    assert spooled[0].closed
    assert post(site).status_code == 200


def test_no_path_or_url_that_an_upload_names_is_opened(site, tmp_path, monkeypatch):
    import av

    monkeypatch.chdir(tmp_path)
    (private := tmp_path / "private.wav").write_bytes(SHORT)
    concat = b"ffconcat version 1.0\nfile private.wav\n"
    with av.open(io.BytesIO(concat)) as unguarded:  # Left to itself, the library does read the file.
        assert next(unguarded.decode(audio=0)).samples
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.wav"
        uploads = [("list.ffconcat", concat)]
        for target in (private, f"file:{private}", url):
            hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n"
            dash = (
                '<MPD xmlns="urn:mpeg:dash:schema:mpd:2011" type="static" mediaPresentationDuration="PT1S" '
                'profiles="urn:mpeg:dash:profile:isoff-on-demand:2011"><Period>'
                '<AdaptationSet contentType="audio"><Representation id="0" bandwidth="1">'
                f"<BaseURL>{target}</BaseURL></Representation></AdaptationSet></Period></MPD>"
            )
            uploads += [(str(target), b""), ("a.m3u8", hls.encode()), ("a.mpd", dash.encode())]
            uploads.append(("list.ffconcat", f"ffconcat version 1.0\nfile {target}\n".encode()))
        assert {error_of(post(site, upload))[:2] for upload in uploads} == {(400, "file")}
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_deadline_or_a_client_that_leaves_frees_everything(site, spooled):
    before, (body, headers) = metrics(site), form(LONG)
    scheduler = site.generator.runtime.loop._scheduler
    site.gate.clear()
    try:
        with connect(site, posted(ROUTE, body, **headers)):
            eventually(lambda: scheduler.requests)
            [request] = scheduler.requests
            assert post(site, timeout="0.01").status_code == 504
        eventually(lambda: not site.service.requests)
        assert request.error == "Cancelled."
    finally:
        site.gate.set()
    assert [file.closed for file in spooled] == [True, True]
    counted = [("blockdraft_requests_total", status) for status in ("504", "499")]
    assert [metrics(site)[name] - before.get(name, 0) for name in counted] == [1, 1]
    assert metrics(site)["blockdraft_open_inputs",] == 0


def test_the_deadline_grows_by_the_recordings_length_unless_the_request_sets_it(site, monkeypatch):
    allow, deadlines = Exchange._allow, []

    def noted(exchange, *arguments):
        allow(exchange, *arguments)
        deadlines.append(exchange._deadline.when())

    monkeypatch.setattr(Exchange, "_allow", noted)
    for fields in ({}, {"timeout": "100"}):
        assert post(site, LONG, **fields).status_code == 200
    assert np.diff(deadlines)[::2] == pytest.approx([4.5, 0], abs=1)


def test_no_more_recordings_run_than_a_batch_holds(whisper, site):
    texts = [post(site, audio).json()["text"] for audio in (SHORT, LONG, SHORT)]
    with running(whisper, options=Options(batch_size=2)) as small, ThreadPoolExecutor(3) as pool:
        small.gate.clear()
        answers = [pool.submit(post, small, audio) for audio in (SHORT, LONG, SHORT)]
        eventually(lambda: small.model.windows._waiters)
        small.gate.set()
        assert [answer.result().json()["text"] for answer in answers] == texts


def test_a_short_recording_does_not_wait_for_a_long_one_to_end(whisper, monkeypatch):
    lengths, source = [], Whisper.source
    monkeypatch.setattr(
        Whisper,
        "source",
        lambda own, samples, **padding: lengths.append(len(samples)) or source(own, samples, **padding),
    )
    with running(whisper, options=Options(batch_size=1)) as small, ThreadPoolExecutor(2) as pool:
        small.gate.clear()
        lengths.clear()  # The server has warmed up on a sound of its own.
        answers = [pool.submit(post, small, LONG)]
        eventually(lambda: lengths)
        answers.append(pool.submit(post, small, SHORT))
        eventually(lambda: small.model.windows._waiters)
        small.gate.set()
        assert [answer.result().status_code for answer in answers] == [200, 200]
    assert lengths[1] < lengths[0] == lengths[2]  # The long one's windows are whole.


def test_each_route_finds_the_model_of_its_kind(mixed, alone):
    assert {card.id: card.languages for card in mixed.client.models.list()} == {
        "bundle": ["de", "en", "es", "zh"],
        "en-de": [],
    }
    assert post(mixed).json()["text"] == transcribed(mixed.client, SHORT, "bundle").text
    assert mixed.http.post("/v1/completions", json={"prompt": TEXT}).json()["choices"][0]["text"] == alone(
        "en-de"
    )
    assert mixed.http.get("/v2/models/bundle/ready").status_code == 200
    with pytest.raises(openai.NotFoundError, match="'bundle' alone for speech"):
        transcribed(mixed.client, model="gpt")
    with pytest.raises(openai.BadRequestError, match=r"reads text, not speech\. Use /v1/completions"):
        transcribed(mixed.client, model="en-de")
    with pytest.raises(openai.BadRequestError, match=f"reads speech, not text. Use {ROUTE}"):
        completed(mixed.client, "bundle")


@pytest.mark.parametrize("protocol", PROTOCOLS.values(), ids=PROTOCOLS)
def test_a_server_of_speech_refuses_text_in_the_protocols_form(site, protocol):
    response = site.http.post(protocol.path, json=protocol.body(TEXT))
    assert response.status_code == 400
    assert f"only of speech. Use {ROUTE}" in protocol.message(response.json())


def test_a_server_of_text_refuses_speech_and_its_flags(bundles, whisper, cli):
    with running(bundles["en-de"]) as site:
        assert "no model of speech" in error_of(post(site))[2]
    assert (
        "--language is for models of speech"
        in cli("serve", bundles["en-de"], "--port=0", "--language=de").stderr
    )
    assert "--truncate is for models of text" in cli("serve", whisper, "--port=0", "--truncate").stderr


def test_the_key_the_log_the_metrics_and_a_reload(whisper, tiny, bundle_copy, tmp_path, expected):
    live, log = bundle_copy(whisper), tmp_path / "log"
    with running(live, api_key="key", request_log=str(log)) as site:
        assert post(site).status_code == 401
        assert (
            transcribed(site.client, ("secret.wav", LONG), extra_body={"user": "secret"}).text
            == expected.text
        )
        counts = metrics(site)
        assert counts["blockdraft_audio_seconds_total",] == 4.5
        assert counts["blockdraft_generated_tokens_total",] == expected.generated_tokens
        assert counts["blockdraft_warnings_total", "unsure"] == len(expected.warnings)
        copy_over(tiny("whisper", multilingual=False).bundle, live)
        site.hangups.note()
        eventually(lambda: site.client.models.retrieve("copy").languages == ["en"])
        assert transcribed(site.client).text != expected.text
    assert "secret" not in log.read_text()
    entry = json.loads(log.read_text().splitlines()[1])
    assert entry.items() >= {"protocol": "transcriptions", "model": "copy", "audio_seconds": 4.5}.items()
    assert 0 < entry["queue_seconds"] <= entry["first_token_seconds"] <= entry["seconds"]


def test_draining_lets_a_transcription_finish(whisper, expected):
    with running(whisper) as site, ThreadPoolExecutor(1) as pool:
        site.gate.clear()
        answer = pool.submit(transcribed, site.client)
        eventually(lambda: site.service.requests)
        site.server.handle_exit(15, None)
        assert post(site).status_code == 503
        site.gate.set()
        assert answer.result().text == expected.text
        site.thread.join()


@pytest.mark.large
def test_replicas_transcribe_beside_a_model_of_text(whisper, bundles, alone, site):
    [own] = site.generator.transcribe(SHORT, RAW)
    flags = "--replicas=2", "--threads=1", "--raw", f"--max-upload-bytes={MAX_BYTES}"
    with serving(whisper, bundles["en-de"], *flags) as (port, process), ThreadPoolExecutor(4) as pool:
        client = clients(port)[0]
        assert set(pool.map(lambda _: transcribed(client, SHORT).text, range(8))) == {own.text}
        assert [*transcribed(client, SHORT, stream=True)][-1].text == own.text
        assert completed(client, "en-de") == alone("en-de")
        with pytest.raises(openai.APIStatusError, match=f"{MAX_BYTES:,} bytes"):
            transcribed(client, bytes(MAX_BYTES))
        process.terminate()
        assert process.wait(120) == 0


@pytest.mark.real
def test_a_real_whisper_hears_a_real_recording(published):
    if not (path := shared_folder() / "data/speech/ljspeech/LJ001-0002.flac").is_file():
        pytest.skip("speech/ljspeech is not under $BLOCKDRAFT_DATA/data")
    with running(published("openai/whisper-tiny").bundle) as site:
        verbose = transcribed(site.client, path, response_format="verbose_json")
    assert "comparatively modern" in verbose.text
    assert verbose.language == "english"
