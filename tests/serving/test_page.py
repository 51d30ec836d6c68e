"""The page in a real browser, against real servers."""

import re
from dataclasses import replace

import pytest
from msgspec import structs
from playwright.sync_api import expect

from blockdraft import Options
from blockdraft.bundle.manifest import Purpose
from blockdraft.serving.page.description import describe
from blockdraft.serving.page.examples import ARTICLE, SENTENCES
from tests.browser import chromium, new_page
from tests.drafters import Scripted
from tests.servers import eventually, running
from tests.tiny import CORPUS

TASKS = {
    "summarization": {"prefix": "summarize: ", "max_length": 9, "num_beams": 3},
    "translation_en_to_fr": {"prefix": "translate English to French: ", "max_length": 12},
}
GERMAN = {"target_lang": "de_DE"}  # what the page starts with
REPEATER = Scripted(lambda sequence: sequence.tokens[-1:] * 4)  # whatever earlier requests were
# Every run seems slow, so a race has one round.
SLOW_CLOCK = "let readings = 0; performance.now = () => 1000 * readings++"
# The clock stands still, except that each request moves it on by the next of its side's times.
SCRIPTED_CLOCK = """times => {
  const send = fetch;
  window.now = 0;
  window.sides = [];
  performance.now = () => now;
  window.fetch = (path, options) => {
    sides.push(JSON.parse(options.body).drafter === "none" ? "plain" : "drafted");
    now += times[sides.at(-1)].shift();
    return send(path, options);
  };
}"""

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def site(tiny):
    with running(tiny("mbart50", max_length=14).bundle, max_inputs=20, max_body_bytes=20_000) as site:
        yield site


@pytest.fixture
def page(browser, site):
    """With reduced motion, a race shows its end at once."""
    with new_page(browser, reduced_motion="reduce") as (page, requests):
        page.add_init_script(SLOW_CLOCK)
        yield page
    site.gate.set()
    assert all(url.startswith("http://127.0.0.1:") for url in requests)


def visit(page, site, path="/"):
    page.goto(f"http://127.0.0.1:{site.port}{path}")
    expect(page.get_by_role("heading", level=1)).to_contain_text("bundle")
    page.locator("summary").click()


def start(page, text):
    page.get_by_label("Text", exact=True).fill(text)
    page.keyboard.press("Control+Enter")


def run(page, text):
    start(page, text)
    return outcome(page)


def outcome(page):
    """Return the verdict and the notes, or else the problem."""
    expect(page.get_by_role("button", name="Cancel")).to_be_hidden()
    return page.get_by_role("alert").text_content() or page.get_by_role("status").text_content()


def outputs(page):
    return [page.locator(f"#{side}-text").inner_text() for side in ("drafted", "plain")]


def times(page):
    return page.locator(".time").all_text_contents()


def reference(site, text, **options):
    return site.generator.generate(text, Options(**options))[0]


def set_server(site, monkeypatch, **settings):
    monkeypatch.setattr(site.service, "settings", replace(site.service.settings, **settings))


def hold_plain_run(site, monkeypatch):
    """The verifier stops once the warm-up and the first drafted run are over."""
    prepare = site.generator.prepare

    def holding(texts, options, **settings):
        if options.drafter == "none" and options.max_new_tokens is None:
            site.gate.clear()
        return prepare(texts, options, **settings)

    monkeypatch.setattr(site.generator, "prepare", holding)


def test_a_newcomer_is_told_what_this_is_and_can_run_an_example(page, site):
    page.goto(f"http://127.0.0.1:{site.port}/")
    expect(page.get_by_role("banner")).to_contain_text(
        re.compile("translates between 52 languages.*drafted", re.S)
    )
    expect(page.get_by_label("Text", exact=True)).to_be_focused()
    expect(page.get_by_label("Task")).to_be_hidden()
    page.get_by_role("button", name="Try an example").click()
    assert "with the same text" in outcome(page)
    assert outputs(page) == [reference(site, SENTENCES["en"], **GERMAN).text] * 2


def test_languages_are_chosen_by_name(page, site):
    visit(page, site)
    page.get_by_label("From").select_option(label="German (de_DE)")
    page.get_by_label("To", exact=True).select_option(label="French (fr_XX)")
    run(page, CORPUS[1])
    expected = reference(site, CORPUS[1], source_lang="de_DE", target_lang="fr_XX").text
    assert outputs(page) == [expected] * 2
    assert expected != reference(site, CORPUS[1], **GERMAN).text


def test_the_race_replays_each_sides_median_run_after_a_warm_up(page, site):
    visit(page, site)
    page.evaluate(SCRIPTED_CLOCK, {"drafted": [900, 70, 20, 40, 90, 30], "plain": [5, 100, 300, 110, 90, 95]})
    assert "Drafting was 2.50× as fast" in run(page, CORPUS[0])  # noqa: RUF001
    assert times(page) == ["40.0 ms", "100 ms"]
    assert page.evaluate("sides")[2:6] == ["drafted", "plain", "plain", "drafted"]
    assert re.search(r"timed alone, 5 times.* 20\.0 ms to 90\.0 ms", page.locator("#method").inner_text())
    text = outputs(page)[0]

    page.get_by_label("Clock").fill("100")  # half-way
    assert times(page) == ["40.0 ms", "50.0 ms"]
    assert outputs(page) == [text, ""]
    expect(page.locator("#pace")).to_have_text("at 1/20 speed")
    page.get_by_role("button", name="Replay").click()
    assert outputs(page) == ["", ""]
    page.evaluate("now += 20 * 30")
    expect(page.locator(".time")).to_have_text(["30.0 ms", "30.0 ms"])
    page.evaluate("now += 20 * 70")
    expect(page.locator(".finished")).to_have_count(2)
    assert outputs(page) == [text, text]


@pytest.mark.parametrize(
    ("drafted", "said"), [(3000, "Plain decoding was 1.50"), (1960, "Both took about as long")]
)
def test_a_race_that_drafting_does_not_win_is_reported_so(page, site, drafted, said):
    visit(page, site)
    page.evaluate(SCRIPTED_CLOCK, {"drafted": [1, drafted], "plain": [1, 2000]})
    assert re.match(f"{said}.*no trained drafter", run(page, CORPUS[0]))
    expect(page.locator("#method")).to_contain_text("once")


def test_the_sides_never_share_the_server_and_its_defaults_do_not_spoil_the_race(page, site, monkeypatch):
    prepare, seen = site.generator.prepare, set()

    def watched(texts, options, **settings):
        seen.add((site.service.requests, options.drafter, options.samples))
        return prepare(texts, options, **settings)

    monkeypatch.setattr(site.generator, "prepare", watched)
    set_server(site, monkeypatch, options=Options(drafter="none", temperature=2, min_new_tokens=10))
    visit(page, site)
    assert "the same text" in run(page, CORPUS[0])
    assert seen == {(1, "auto", True), (1, "none", True)}


def test_different_outputs_are_reported(page, site, monkeypatch):
    set_server(site, monkeypatch, options=Options(drafter=REPEATER, block_size=4, beta=5, tau=100))
    visit(page, site)
    assert re.search("with different text.*relaxes verification", run(page, CORPUS[0]))
    assert len(set(outputs(page))) == 2


def test_colours_stay_on_their_words_across_blank_lines(page, site, monkeypatch):
    set_server(site, monkeypatch, options=Options(drafter=REPEATER, block_size=3))
    sentences = ["The ferry leaves.", "Trains run late."]
    request = {"prompt": sentences, "spans": True, **GERMAN}
    first, second = (
        [["drafted" if span["drafted"] else "own", span["text"]] for span in choice["spans"]]
        for choice in site.http.post("/v1/completions", json=request).json()["choices"]
    )
    visit(page, site)
    page.get_by_label("Split sentences").check()
    assert "the same text" in run(page, "\n\n\n".join(sentences))
    spans = page.locator("#drafted-text :not(.unwritten)")
    shown = spans.evaluate_all("spans => spans.map(span => [span.className, span.textContent])")
    passed = [span for span in shown if span[0] == "passed"]
    assert shown == [*first, *passed, *second]
    assert "".join(text for _, text in passed) == "\n\n\n"
    assert {kind for kind, _ in shown} == {"drafted", "own", "passed"}


def test_an_input_without_letters_gives_the_same_text_and_no_figure_for_no_work(page, site):
    visit(page, site)
    assert "the same text" in run(page, "123")
    assert run(page, "---").startswith("There is nothing to decode, so both give the same text.")
    assert outputs(page) == ["---", "---"]
    expect(page.locator("#timing")).to_be_hidden()


def test_beams_do_not_race_and_list_their_alternatives_with_scores(page, site):
    hypotheses = reference(site, CORPUS[0], num_beams=4, num_hypotheses=4, **GERMAN).hypotheses
    visit(page, site)
    page.get_by_label("Beams").select_option("4")
    page.evaluate(SCRIPTED_CLOCK, {"drafted": [], "plain": [1] * 9})
    said = run(page, CORPUS[0])
    assert said.startswith("Beam search is not drafted")
    assert "trained drafter" not in said
    assert page.evaluate("sides") == ["plain"]
    expect(page.locator("#timing")).to_be_hidden()
    expect(page.locator("#drafted-text")).to_be_hidden()
    expect(page.locator("#plain-text")).to_have_text(hypotheses[0].text)
    cells = page.get_by_role("cell").all_text_contents()
    assert cells[1::2] == [hypothesis.text for hypothesis in hypotheses]
    assert list(map(float, cells[::2])) == pytest.approx([each.score for each in hypotheses], abs=1e-3)
    page.get_by_label("Split sentences").check()
    assert "untick “Split sentences”" in run(page, CORPUS[0])
    expect(page.get_by_role("table")).to_be_hidden()


def test_protected_spans_come_through(page, site):
    visit(page, site)
    text = "The ferry leaves at {time} today."
    run(page, text)
    assert "{time}" not in outputs(page)[0]
    page.get_by_label("Protect spans").check()
    assert "the same text" in run(page, text)
    assert "{time}" in outputs(page)[0]


def test_each_task_has_its_own_example_and_output(page, tiny):
    with running(tiny("t5", max_length=14, config={"task_specific_params": TASKS}).bundle) as site:
        visit(page, site)
        expect(page.get_by_label("Task").get_by_role("option")).to_have_text(
            ["Your own instruction", "Summarise", "Translate English to French"]
        )
        expect(page.get_by_label("From")).to_be_hidden()
        for label, task, example, purpose in (
            ("Summarise", "summarization", ARTICLE, "summarises"),
            ("Translate English to French", "translation_en_to_fr", SENTENCES["en"], "English into French"),
        ):
            page.get_by_label("Task").select_option(label=label)
            expect(page.get_by_role("banner")).to_contain_text(purpose)
            page.get_by_role("button", name="Try an example").click()
            outcome(page)
            assert outputs(page) == [reference(site, example, task=task).text] * 2
            assert outputs(page)[0] != reference(site, example).text


def test_an_output_that_is_cut_off_says_so_once(page, site):
    visit(page, site)
    for limit in ("", "3"):
        page.get_by_label("Length limit").fill(limit)
        run(page, CORPUS[0])
        [note] = page.get_by_role("listitem").filter(has_text="cut off").all_text_contents()
        assert f"length limit of {limit or 13} tokens. Raise “Length limit”" in note


def test_advice_names_the_pages_controls_and_following_it_works(page, site):
    visit(page, site)
    text = "The ferry to the island leaves at noon, and the café opens later. " * 9
    assert re.fullmatch(r"The source has \d+ tokens.*“Truncate”.*“Split sentences”\.", run(page, text))
    page.get_by_label("Truncate").check()
    said = run(page, text)
    assert "was truncated" in said
    assert "Use “Split sentences”" in said
    assert "`" not in said
    page.get_by_label("Split sentences").check()
    assert run(page, "Go on. " * 30).endswith("Shorten it, or lower “Beams”.")
    assert run(page, "word " * 5000) == "The text is larger than this server takes. Shorten it."


def test_a_remedy_that_the_page_lacks_is_left_out(page, site, monkeypatch):
    first = reference(site, CORPUS[0], **GERMAN).token_ids[1]
    monkeypatch.setattr(site.generator.tokenizer, "target_unknown", first)
    visit(page, site)
    run(page, CORPUS[0])
    expect(page.get_by_role("listitem").filter(has_text="gap")).to_have_text(re.compile(r"by hand\.$"))


def test_a_wrong_key_is_named_and_nothing_shows_without_the_right_one(page, site, monkeypatch):
    set_server(site, monkeypatch, api_key="sésame ☂")
    assert site.http.get("/page/model").status_code == 401
    page.goto(f"http://127.0.0.1:{site.port}/")
    key = page.get_by_label("API key")
    expect(key).to_be_focused()
    assert run(page, CORPUS[0]) == "Enter this server's API key."
    key.fill("barley")
    assert run(page, CORPUS[0]).startswith("That API key is wrong.")
    expect(key).to_have_attribute("aria-invalid", "true")
    assert not re.search("bundle|de_DE", page.content())
    key.fill("sésame ☂")
    key.press("Enter")
    expect(page.get_by_label("Text", exact=True)).to_be_focused()
    assert "the same text" in run(page, CORPUS[0])


def test_a_long_run_shows_its_text_so_far_and_can_be_cancelled(page, site, monkeypatch):
    expected = reference(site, CORPUS[0], **GERMAN).text
    visit(page, site)
    hold_plain_run(site, monkeypatch)
    start(page, CORPUS[0])
    expect(page.locator("#drafted-text")).to_have_text(expected)
    expect(page.get_by_role("status")).to_contain_text("Running")
    page.get_by_role("button", name="Cancel").click()
    assert outcome(page) == "Cancelled."
    assert outputs(page) == [expected, ""]
    expect(page.get_by_role("button", name="Run")).to_be_focused()
    eventually(lambda: site.service.requests == 0)


def test_a_new_run_replaces_the_one_in_progress_and_escape_cancels(page, site):
    expected = reference(site, CORPUS[1], **GERMAN).text
    assert expected != reference(site, CORPUS[0], **GERMAN).text
    visit(page, site)
    site.gate.clear()
    start(page, CORPUS[2])
    page.keyboard.press("Escape")
    assert outcome(page) == "Cancelled."
    start(page, CORPUS[0])
    start(page, CORPUS[1])
    expect(page.get_by_role("status")).to_contain_text("Running")
    site.gate.set()
    assert "the same text" in outcome(page)
    assert outputs(page) == [expected] * 2


def test_a_stopped_server_gives_a_plain_message_and_the_text_stays(page, tiny, monkeypatch):
    with running(tiny("mbart50", max_length=14).bundle) as site:
        expected = reference(site, CORPUS[0], **GERMAN).text
        visit(page, site)
        hold_plain_run(site, monkeypatch)
        start(page, CORPUS[0])
        expect(page.locator("#drafted-text")).to_have_text(expected)
        site.server.should_exit = True
        assert outcome(page).startswith("There is no connection to the server.")
    assert outputs(page) == [expected, ""]
    expect(page.locator("#timing")).to_be_hidden()
    expect(page.get_by_label("Text", exact=True)).to_have_value(CORPUS[0])
    assert run(page, CORPUS[1]).startswith("There is no connection to the server.")


def test_a_proxys_error_page_gives_a_plain_message(page, site):
    visit(page, site)
    page.route("**/v1/completions", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    assert run(page, CORPUS[0]).startswith("The server answered with error 502.")


def test_markup_stays_text_on_a_phone_behind_a_path_prefix(page, site, monkeypatch):
    markup, join = "<img/src=x/id=intruder>" + "W" * 80, site.generator.tokenizer._join
    monkeypatch.setattr(site.generator.tokenizer, "_join", lambda ids: markup + join(ids))
    page.route("**/*", lambda route: route.abort())
    page.route("**/en-de/**", lambda route: route.continue_(url=route.request.url.replace("/en-de", "")))
    page.set_viewport_size({"width": 320, "height": 640})
    visit(page, site, "/en-de/")
    for beams, shown in (("2", "td:last-child"), ("1", ".output")):
        page.get_by_label("Beams").select_option(beams)
        run(page, CORPUS[0])
        expect(page.locator(f"{shown}:visible")).to_contain_text([markup] * 2)
        assert page.locator("#intruder").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_only_the_pages_own_files_are_served_and_none_may_run_inline_code(site):
    assert "unsafe" not in site.http.get("/").headers["content-security-policy"]
    assert [site.http.get(f"/page/{name}").status_code for name in ("api.js", "examples.py")] == [200, 404]


@pytest.mark.parametrize(
    ("purpose", "kind", "example"),
    [
        (Purpose("translation", "de", "en"), "translation", SENTENCES["de"]),
        (Purpose("translation", "fi", "en"), "translation", None),
        (Purpose("summarisation"), "summary", ARTICLE),
        (Purpose("other"), "other", SENTENCES["en"]),
    ],
    ids=["German", "Finnish", "summary", "other"],
)
def test_the_example_suits_the_model(site, monkeypatch, purpose, kind, example):
    manifest = site.generator.bundle.manifest
    changed = structs.replace(manifest, purpose=purpose, text=structs.replace(manifest.text, languages=None))
    monkeypatch.setattr(site.generator, "bundle", replace(site.generator.bundle, manifest=changed))
    task = describe(site.service)["tasks"][0]
    assert task["kind"] == kind
    assert task["example"] == example
