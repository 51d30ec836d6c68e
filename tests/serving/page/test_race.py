"""How the page times the two sides, and what it says of them."""

import re

import pytest
from playwright.sync_api import expect

from blockdraft import Options
from tests.drafters import Scripted
from tests.servers import eventually
from tests.serving.page.steps import (
    GERMAN,
    PHONE,
    REPEATER,
    answer_with,
    hold_plain_run,
    notes,
    outcome,
    outputs,
    reference,
    run,
    set_server,
    start,
    visit,
)
from tests.tiny import CORPUS

# The clock stands still, except that each request moves it on by the next of its side's times.
SCRIPTED_CLOCK = """times => {
  const send = fetch;
  window.now = 0;
  window.sides = [];
  performance.now = () => now;
  window.fetch = (path, options) => {
    if (!options.body) return send(path, options);
    sides.push(JSON.parse(options.body).drafter === "none" ? "plain" : "drafted");
    now += times[sides.at(-1)].shift();
    return send(path, options);
  };
}"""


@pytest.fixture
def drafting(site, monkeypatch):
    """The drafter knows the output for the first sentence of the corpus."""
    ids = reference(site, CORPUS[0], **GERMAN).token_ids
    drafter = Scripted(lambda sequence: ids[sequence.generated :])
    set_server(site, monkeypatch, options=Options(raw=True, drafter=drafter, block_size=4))


def times(page):
    return page.locator(".time").all_text_contents()


def test_the_race_replays_each_sides_median_run_after_a_warm_up(page, site, drafting):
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
def test_a_race_that_drafting_does_not_win_is_reported_so(page, site, drafting, drafted, said):
    visit(page, site)
    page.evaluate(SCRIPTED_CLOCK, {"drafted": [1, drafted], "plain": [1, 2000]})
    assert re.match(f"{said}.*no trained drafter", run(page, CORPUS[0]))
    expect(page.locator("#method")).to_contain_text("once")


@pytest.mark.parametrize("drafted", [1000, 4000], ids=["faster", "slower"])
def test_there_is_no_winner_when_no_guess_was_kept(page, site, monkeypatch, drafted):
    set_server(site, monkeypatch, options=Options(raw=True, drafter=Scripted(lambda sequence: [])))
    visit(page, site)
    page.evaluate(SCRIPTED_CLOCK, {"drafted": [1, drafted], "plain": [1, 2000]})
    assert re.match("Nothing was drafted, since .* no winner.*no trained drafter", run(page, CORPUS[0]))
    expect(page.locator("#drafted-share")).to_have_text("0% of the text")
    expect(page.locator("#timing")).to_be_hidden()


def test_there_is_no_winner_when_next_to_nothing_was_drafted(page, site):
    spans = [{"text": "a", "drafted": True}, {"text": "b" * 300, "drafted": False}]
    visit(page, site)
    answer_with(page, [{"index": 0, "text": "a" + "b" * 300, "spans": spans}])
    assert run(page, CORPUS[0]).startswith("Almost nothing was drafted, so there is no winner.")


def test_a_source_that_stands_is_marked_and_explained_and_wins_no_race(page, site):
    visit(page, site)
    page.get_by_label("Raw").uncheck()
    assert run(page, CORPUS[0]).startswith("None of this text is the model's, so there is no winner.")
    expect(page.locator("#drafted-text .passed")).to_have_text(CORPUS[0])
    [note] = notes(page)
    assert "`" not in note
    expect(page.locator("#timing")).to_be_hidden()


def test_the_sides_never_share_the_server_and_its_defaults_do_not_spoil_the_race(page, site, monkeypatch):
    prepare, seen = site.generator.prepare, set()

    def watched(texts, options, **settings):
        seen.add((site.service.requests, options.drafter, options.samples))
        return prepare(texts, options, **settings)

    monkeypatch.setattr(site.generator, "prepare", watched)
    set_server(site, monkeypatch, options=Options(raw=True, drafter="none", temperature=2, min_new_tokens=10))
    visit(page, site)
    assert "the same text" in run(page, CORPUS[0])
    assert seen == {(1, "auto", True), (1, "none", True)}


def test_different_outputs_are_reported(page, site, monkeypatch):
    set_server(site, monkeypatch, options=Options(raw=True, drafter=REPEATER, block_size=4, beta=5, tau=100))
    visit(page, site)
    assert re.search("with different text.*relaxes verification", run(page, CORPUS[0]))
    assert len(set(outputs(page))) == 2


def test_colours_stay_on_their_words_across_blank_lines(page, site, monkeypatch):
    set_server(site, monkeypatch, options=Options(raw=True, drafter=REPEATER, block_size=3))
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


def test_alternatives_cover_a_whole_paragraph(page, site):
    text, options = "The ferry leaves. Trains run late.", {"num_beams": 2, "num_hypotheses": 2, **GERMAN}
    hypotheses = reference(site, text, split_sentences=True, **options).hypotheses
    visit(page, site)
    page.get_by_label("Beams").select_option("2")
    page.get_by_label("Split sentences").check()
    run(page, text)
    assert page.get_by_role("cell").all_text_contents()[1::2] == [each.text for each in hypotheses]


@pytest.mark.parametrize(
    ("scores", "shown"),
    [
        ([-0.0051234, -0.0052, -0.00531, -0.0054], ["-0.005123", "-0.005200", "-0.005310", "-0.005400"]),
        ([-12.3401, -12.3402, -12.3402, -13], ["-12.3401", "-12.3402", "-12.3402", "-13.0000"]),
    ],
    ids=["small", "close"],
)
def test_scores_that_differ_look_different(page, site, scores, shown):
    choices = [{"index": index, "text": "Text", "score": score} for index, score in enumerate(scores)]
    visit(page, site)
    answer_with(page, choices)
    page.get_by_label("Beams").select_option("4")
    run(page, CORPUS[0])
    assert page.get_by_role("cell").all_text_contents()[::2] == shown


def test_a_long_run_shows_its_text_so_far_and_can_be_cancelled(page, site, monkeypatch):
    expected = reference(site, CORPUS[0], **GERMAN).text
    visit(page, site)
    hold_plain_run(site, monkeypatch)
    start(page, CORPUS[0])
    expect(page.locator("#drafted-text")).to_have_text(expected)
    expect(page.get_by_role("status")).to_contain_text("Running")
    expect(page.locator("#progress")).to_have_text(re.compile(r"Plain: about 0% done, after \d+ s"))
    page.get_by_role("button", name="Cancel").click()
    assert outcome(page) == "Cancelled."
    assert outputs(page) == [expected, ""]
    expect(page.get_by_role("button", name="Run")).to_be_focused()
    eventually(lambda: site.service.requests == 0)


def test_progress_shows_on_a_phone_before_any_text_has_come(page, site):
    page.set_viewport_size(PHONE)
    visit(page, site)
    site.gate.clear()
    start(page, CORPUS[0])
    progress = page.locator("#progress")
    expect(progress).to_have_text(re.compile(r"Warming up, for \d+ s"))
    expect(progress).to_be_in_viewport(ratio=1)
    site.gate.set()
    outcome(page)
    expect(progress).to_be_hidden()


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
