"""The page's errors and notes: what they advise, and where they stand."""

import re
import signal

from playwright.sync_api import expect

from blockdraft import Options
from tests.servers import running
from tests.serving.page.steps import (
    GERMAN,
    PHONE,
    answer_with,
    hold_plain_run,
    notes,
    outcome,
    outputs,
    reference,
    run,
    set_server,
    start,
    text_box,
    visit,
)
from tests.tiny import CORPUS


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
    assert run(page, "Go on. " * 30).endswith("takes at once. Shorten it.")
    page.get_by_label("Beams").select_option("4")
    assert run(page, "Go on. " * 6).endswith("Shorten it, or lower “Beams”.")
    page.get_by_label("Beams").select_option("2")
    assert run(page, "Go on. " * 6).startswith("Beam search")
    assert run(page, "word " * 5000) == "The text is larger than this server takes. Shorten it."


def test_a_gap_is_reported_with_a_remedy_that_needs_no_flag(page, site, monkeypatch):
    first = reference(site, CORPUS[0], **GERMAN).token_ids[1]
    monkeypatch.setattr(site.generator.tokenizer, "target_unknown", first)
    visit(page, site)
    run(page, CORPUS[0])
    expect(page.get_by_role("listitem").filter(has_text="gap")).to_have_text(re.compile(r"by hand\.$"))


def test_a_note_names_controls_but_quotes_the_users_text_as_it_is(page, site):
    quoted = ", ".join(map(repr, ["Set `raw`, or run `make`.", "It's `protect`.", 'It\'s "`truncate`".']))
    visit(page, site)
    answer_with(
        page, [{"index": 0, "text": "Text", "warnings": [f"The model's lost {quoted}. Use `protect`."]}]
    )
    run(page, CORPUS[0])
    assert notes(page) == [f"The model's lost {quoted}. Use “Protect spans”."]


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


def test_on_a_phone_each_message_is_in_view_with_its_cause(page, site, monkeypatch):
    set_server(site, monkeypatch, api_key="sesame")
    page.set_viewport_size(PHONE)
    page.goto(f"http://127.0.0.1:{site.port}/")
    key, alert = page.get_by_label("API key"), page.get_by_role("alert")
    expect(key).to_be_focused()
    page.locator("summary").click()
    for given, text, cause, said in (
        ("barley", CORPUS[0], key, "That API key is wrong"),
        ("sesame", " ", text_box(page), "Enter a text"),
        ("sesame", "word " * 5000, text_box(page), "larger than this server takes"),
    ):
        key.fill(given)
        assert said in run(page, text)
        expect(alert).to_be_in_viewport(ratio=1)
        expect(cause).to_be_in_viewport()
        expect(page.locator("[aria-invalid=true]")).to_have_id(cause.get_attribute("id"))


def test_the_notes_on_a_long_text_come_before_it(page, site):
    page.set_viewport_size(PHONE)
    visit(page, site)
    answer_with(page, [{"index": 0, "text": "Ein Satz.\n" * 400, "warnings": ["Take care."]}])
    run(page, CORPUS[0])
    expect(page.get_by_role("listitem")).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollHeight") < 5 * PHONE["height"]


def test_a_blank_text_is_not_sent_and_a_blank_output_is_explained(page, site):
    visit(page, site)
    for text in ("", "   ", "\n\t\u00a0\u200b"):
        assert run(page, text) == "Enter a text."
        expect(page.get_by_role("region", name="Results")).to_be_hidden()
    answer_with(page, [{"index": 0, "text": ""}])
    run(page, CORPUS[0])
    assert notes(page) == ["The model wrote nothing. Try another text."]


def test_a_strict_server_says_why_a_text_failed(page, site, monkeypatch):
    set_server(site, monkeypatch, options=Options(strict=True))
    visit(page, site)
    assert run(page, CORPUS[0]).endswith("With the server's --strict, that is a failure.")


def test_a_stopped_server_gives_a_plain_message_and_the_text_stays(page, tiny, monkeypatch):
    with running(tiny("mbart50", max_length=14).bundle, options=Options(raw=True)) as site:
        expected = reference(site, CORPUS[0], **GERMAN).text
        visit(page, site)
        hold_plain_run(site, monkeypatch)
        start(page, CORPUS[0])
        expect(page.locator("#drafted-text")).to_have_text(expected)
        for _ in range(2):
            site.server.handle_exit(signal.SIGTERM, None)
        assert outcome(page).startswith("There is no connection to the server.")
    assert outputs(page) == [expected, ""]
    expect(page.locator("#timing")).to_be_hidden()
    expect(page.get_by_label("Text", exact=True)).to_have_value(CORPUS[0])
    assert run(page, CORPUS[1]).startswith("There is no connection to the server.")


def test_a_proxys_error_page_gives_a_plain_message(page, site):
    visit(page, site)
    page.route("**/v1/completions", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    assert run(page, CORPUS[0]).startswith("The server answered with error 502.")
