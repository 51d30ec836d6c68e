"""The page with a model of speech: a file or the microphone, the race, segments and downloads."""

import json
import shutil

import pytest
from playwright.sync_api import expect

from blockdraft import Options
from blockdraft.speech.subtitles import document
from tests.browser import new_page
from tests.drafters import Scripted
from tests.servers import eventually, running, wav_bytes
from tests.serving.page.conftest import SLOW_CLOCK
from tests.serving.page.steps import PHONE, behind_prefix, outcome, run, set_server, text_box, visit
from tests.tiny import CORPUS
from tests.tiny_whisper import sound

AUDIO = wav_bytes(sound(3))
DROP = """bytes => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], "dropped.wav"));
  const event = new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true });
  return document.body.dispatchEvent(event);
}"""
WATCH_MICROPHONE = """
const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
navigator.mediaDevices.getUserMedia = async wanted => (window.microphone = await open(wanted));
window.setTimeout = (action, ms) => (window.timer = { action, ms });
"""


@pytest.fixture(scope="module")
def site(tiny, whisper):
    bundles = whisper, tiny("t5", max_length=14).bundle
    with running(*bundles, names=("bundle", "text"), max_upload_bytes=200_000, max_audio_seconds=4) as site:
        yield site


def choose(page, audio=AUDIO, name="talk.wav"):
    page.get_by_label("Recording").set_input_files({"name": name, "mimeType": "audio/wav", "buffer": audio})


def race(page):
    page.get_by_role("button", name="Run").click()
    return outcome(page)


def outputs(page):
    return page.locator(".output").all_text_contents()


def downloaded(page, name):
    with page.expect_download() as download:
        page.get_by_role("link", name=f"Download {name}").click()
    return download.value.suggested_filename, download.value.path().read_bytes().decode()


def test_a_file_races_with_drafted_spans_and_gives_segments_and_downloads(page, site, monkeypatch):
    [raw] = site.generator.transcribe(short := wav_bytes(sound(1)), Options(raw=True))
    [own] = site.generator.transcribe(AUDIO)
    visit(page, site)
    expect(text_box(page)).to_be_hidden()
    expect(page.locator("#file-hint")).to_contain_text("200,000 bytes and 4 seconds")
    choose(page)
    assert "the same text" in race(page)
    assert outputs(page) == [own.text] * 2
    assert page.locator("#segments td:last-child").all_text_contents() == [each.text for each in own.segments]
    for name, format in (("SRT", "srt"), ("WebVTT", "vtt")):
        assert downloaded(page, name) == (f"talk.{format}", document(own.segments, format))
    assert downloaded(page, "text")[1] == f"{own.text}\n"
    assert len(json.loads(downloaded(page, "JSON")[1])["segments"]) == len(own.segments)
    page.get_by_role("button", name="Play from").last.click()
    page.wait_for_function(
        "start => player.played.length && player.played.start(0) > start - 0.01", arg=own.segments[-1].start
    )

    forced = 3  # The language, the task and the token against timestamps come first.
    drafter = Scripted(lambda sequence: raw.token_ids[max(sequence.generated - forced, 0) :])
    set_server(site, monkeypatch, options=Options(raw=True, drafter=drafter, block_size=4))
    assert not page.evaluate(DROP, [*short])  # The browser was kept from opening the file itself.
    expect(page.locator("#changed")).to_be_visible()
    expect(page.get_by_role("button", name="Play from").last).to_be_disabled()
    assert "The server has changed" in race(page)
    race(page)
    assert outputs(page) == [raw.text] * 2
    expect(page.locator("#timing")).to_be_visible()
    assert page.locator("#drafted-text .drafted").count() > 0


def test_the_controls_set_their_fields_and_markup_stays_text_on_a_phone(page, site, monkeypatch):
    markup, join = "<img/src=x/id=intruder>" + "W" * 80, site.generator.tokenizer._join
    monkeypatch.setattr(site.generator.tokenizer, "_join", lambda ids: markup + join(ids))
    options = Options(translate=True, language="es", prompt="ferry", num_beams=2, raw=True)
    [own] = site.generator.transcribe(short := wav_bytes(sound(1)), options)
    behind_prefix(page, "/whisper")
    page.set_viewport_size(PHONE)
    visit(page, site, "/whisper/")
    choose(page, short, f"{markup}.wav".replace("/", " "))
    page.get_by_label("Task").select_option("Translate to English")
    page.get_by_label("Spoken language").select_option("es")
    page.get_by_label("Names and terms").fill("ferry")
    page.get_by_label("Beams").select_option("2")
    page.get_by_label("Raw").check()
    assert "there is no race" in race(page)
    assert page.locator("#plain-text, #segments td:last-child").all_text_contents() == [own.text] * 2
    assert page.locator("#intruder").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_each_problem_is_explained_and_a_model_of_text_gets_its_box_back(page, site):
    visit(page, site)
    assert race(page) == "Choose a file, or record one."
    for audio, cause in (
        (bytes(200_001), "limit of 200,000 bytes"),
        (wav_bytes(sound(5)), "limit of 4 s"),
        (b"words", "damaged or not audio"),
    ):
        choose(page, audio)
        assert cause in race(page)
        expect(page.get_by_label("Recording")).to_be_focused()
    choose(page)
    page.get_by_label("Names and terms").fill("word " * 200)
    assert race(page).startswith("“Names and terms” has")
    page.get_by_role("button", name="Record", exact=True).click()
    expect(page.get_by_role("alert")).to_contain_text("microphone is missing or not allowed")
    page.get_by_label("Model").select_option("text")
    expect(page.get_by_label("Recording")).to_be_hidden()
    assert "the same text" in run(page, CORPUS[0])


def test_the_microphone_records_until_it_is_stopped_or_reaches_the_limit(browser, site, monkeypatch):
    set_server(site, monkeypatch, max_audio_seconds=600)
    assert site.http.get("/").headers["permissions-policy"] == "microphone=(self), camera=()"
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))))
    flags = ["--disable-gpu", "--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    with (
        browser.browser_type.launch(executable_path=program, args=flags) as listening,
        new_page(listening, reduced_motion="reduce") as (page, _),
    ):
        page.add_init_script(SLOW_CLOCK + ";" + WATCH_MICROPHONE)
        visit(page, site)
        for is_stopped in (True, False):
            page.get_by_role("button", name="Record", exact=True).click()
            stop = page.get_by_role("button", name="Stop recording")
            expect(stop).to_be_visible()
            eventually(lambda: page.evaluate("microphone.getTracks()[0].stats.deliveredFramesDuration") > 500)
            assert 580_000 < page.evaluate("timer.ms") < 600_000
            stop.click() if is_stopped else page.evaluate("timer.action()")
            expect(stop).to_be_hidden()
            assert not page.evaluate("microphone.active")
        assert page.evaluate("file.files[0].name") == "recording.webm"
        assert "the same text" in race(page)
