"""What the page offers, and that it sends what it shows."""

import re

import pytest
from playwright.sync_api import expect

from blockdraft import Options
from blockdraft.serving.page.examples import ARTICLE, SENTENCES
from tests.servers import running
from tests.serving.page.steps import (
    GERMAN,
    outcome,
    outputs,
    reference,
    run,
    set_server,
    text_box,
    visit,
)
from tests.tiny import CORPUS

FRENCH = "Translate English to French"
TASKS = {
    "summarization": {"prefix": "summarize: ", "max_length": 9, "num_beams": 3},
    "translation_en_to_fr": {"prefix": "translate English to French: ", "max_length": 12},
}


@pytest.fixture(scope="module")
def t5(tiny):
    bundle = tiny("t5", max_length=14, config={"task_specific_params": TASKS}).bundle
    with running(bundle, allow_origin=("*",)) as site:  # One test sends it another server's page.
        yield site


def sent_by(page, text):
    """Run a text, and return the fields of its first request after the warm-up."""
    with page.expect_request(lambda sent: sent.post_data and sent.post_data_json["prompt"] == text) as caught:
        run(page, text)
    return caught.value.post_data_json


def ticked(page):
    return page.locator(":checked + label").all_text_contents()


def test_a_newcomer_is_told_what_this_is_and_can_run_an_example(page, site):
    page.goto(f"http://127.0.0.1:{site.port}/")
    expect(page.get_by_role("banner")).to_contain_text(
        re.compile("translates between 52 languages.*drafted", re.S)
    )
    expect(page.get_by_label("Text", exact=True)).to_be_focused()
    expect(page.get_by_label("Task")).to_be_hidden()
    page.get_by_role("button", name="Try an example").click()
    assert "the same text" in outcome(page)
    assert outputs(page) == [reference(site, SENTENCES["en"], **GERMAN).text] * 2


def test_languages_are_chosen_by_name(page, site):
    visit(page, site)
    page.get_by_label("From").select_option(label="German (de_DE)")
    page.get_by_label("To", exact=True).select_option(label="French (fr_XX)")
    assert sent_by(page, CORPUS[1]).items() >= {"source_lang": "de_DE", "target_lang": "fr_XX"}.items()
    expected = reference(site, CORPUS[1], source_lang="de_DE", target_lang="fr_XX").text
    assert outputs(page) == [expected] * 2
    assert expected != reference(site, CORPUS[1], **GERMAN).text
    expect(page.locator("#heading")).to_contain_text("Translate German to French")
    page.get_by_label("Raw").uncheck()
    assert ticked(page) == ["Split sentences", "Protect spans"]
    page.get_by_label("To", exact=True).select_option("de_DE")  # That is no translation.
    assert ticked(page) == []


def test_protected_spans_come_through(page, site):
    visit(page, site)
    text = "The ferry leaves at {time} today."
    run(page, text)
    assert "{time}" not in outputs(page)[0]
    page.get_by_label("Protect spans").check()
    assert "the same text" in run(page, text)
    assert "{time}" in outputs(page)[0]


def test_each_task_has_its_own_example_and_output(page, t5):
    visit(page, t5)
    expect(page.get_by_label("Task").get_by_role("option")).to_have_text(
        ["Your own instruction", "Summarise", FRENCH]
    )
    expect(page.get_by_label("From")).to_be_hidden()
    page.get_by_label("Raw").check()
    for label, task, example, purpose in (
        ("Summarise", "summarization", ARTICLE, "summarises"),
        (FRENCH, "translation_en_to_fr", SENTENCES["en"], "English into French"),
    ):
        page.get_by_label("Task").select_option(label=label)
        expect(page.get_by_role("banner")).to_contain_text(purpose)
        page.get_by_role("button", name="Try an example").click()
        outcome(page)
        assert outputs(page) == [reference(t5, example, task=task).text] * 2
        assert outputs(page)[0] != reference(t5, example).text
    expect(page.get_by_role("button", name="Bring back my text")).to_be_hidden()


def test_untouched_boxes_show_what_the_server_will_do_and_leave_it_to_the_server(page, t5):
    visit(page, t5)
    expect(page.locator(":indeterminate + label")).to_have_text(["Split sentences", "Protect spans"])
    page.get_by_label("Task").select_option(label=FRENCH)
    assert ticked(page) == ["Split sentences", "Protect spans"]
    assert not sent_by(page, CORPUS[0]).keys() & {"raw", "split_sentences", "protect", "truncate"}
    page.get_by_label("Protect spans").uncheck()
    assert sent_by(page, CORPUS[0])["protect"] is False
    page.get_by_label("Raw").check()
    assert ticked(page) == ["Raw"]
    page.get_by_label("Split sentences").check()
    assert sent_by(page, CORPUS[0]).items() >= {"raw": True, "split_sentences": True}.items()
    page.get_by_label("Task").select_option(label="Summarise")
    page.get_by_label("Raw").uncheck()
    assert ticked(page) == []
    assert "split_sentences" not in sent_by(page, CORPUS[0])


def test_an_example_loses_nothing_that_was_typed(page, site):
    example, back = (page.get_by_role("button", name=name) for name in ("an example", "Bring back my text"))
    visit(page, site)
    text_box(page).press_sequentially("Mein Text")
    example.click()
    outcome(page)
    expect(text_box(page)).to_have_value(SENTENCES["en"])
    text_box(page).press("Control+z")
    expect(text_box(page)).to_have_value("Mein Text")
    expect(back).to_be_hidden()

    page.get_by_label("From").select_option("de_DE")
    example.click()
    example.click()
    outcome(page)
    text_box(page).fill("Another text")
    for text, language in (("Mein Text", "de_DE"), ("Another text", "en_XX")):
        back.click()
        expect(text_box(page)).to_have_value(text)
        expect(page.get_by_label("From")).to_have_value(language)


def test_the_task_on_show_is_sent_whatever_the_servers_default_has_become(page, t5, monkeypatch):
    set_server(t5, monkeypatch, options=Options(raw=True, task="translation_en_to_fr"))
    visit(page, t5)
    assert sent_by(page, CORPUS[0])["task"] == "translation_en_to_fr"
    set_server(t5, monkeypatch, options=Options(raw=True, task="summarization"))
    run(page, CORPUS[0])
    expect(page.get_by_label("Task")).to_have_value(FRENCH)
    assert outputs(page) == [reference(t5, CORPUS[0], task="translation_en_to_fr").text] * 2
    assert outputs(page)[0] != reference(t5, CORPUS[0], task="summarization").text


def test_a_text_that_names_a_task_is_shown_under_that_task(page, t5):
    visit(page, t5)
    page.get_by_label("Task").select_option(label="Summarise")
    text = f" Translate English to French: {CORPUS[0]}"
    assert sent_by(page, text)["task"] == "translation_en_to_fr"
    expect(page.locator("#heading")).to_contain_text(FRENCH)
    assert outputs(page) == [reference(t5, text, task="summarization", raw=False).text] * 2


def test_another_model_at_the_same_address_is_shown_before_anything_is_sent(page, site, t5):
    visit(page, site)
    page.route(
        "**/*", lambda route: route.continue_(url=route.request.url.replace(f":{site.port}", f":{t5.port}"))
    )
    assert run(page, CORPUS[0]).startswith("The server has changed")
    expect(page.get_by_label("From")).to_be_hidden()
    expect(page.get_by_role("banner")).to_contain_text("follows the instruction")
    assert "the same text" in run(page, CORPUS[0])


def test_a_menu_chooses_among_several_models(page, site, t5, tmp_path):
    (other := tmp_path / "other <b>").symlink_to(t5.generator.bundle.folder)
    visit(page, site)
    expect(page.get_by_label("Model")).to_be_hidden()
    with running(
        site.generator.bundle.folder, other, names=["bundle", other.name], options=site.model.options
    ) as both:
        visit(page, both)
        expect(page.get_by_label("From")).to_be_visible()
        page.get_by_label("Model").select_option(other.name)
        expect(page.get_by_role("heading", level=1)).to_contain_text(other.name)
        expect(page.get_by_label("From")).to_be_hidden()
        assert sent_by(page, CORPUS[0])["model"] == other.name
        assert outputs(page) == [reference(t5, CORPUS[0]).text] * 2


def test_a_result_keeps_its_own_heading_and_says_when_the_form_has_moved_on(page, t5):
    visit(page, t5)
    task, changed = page.get_by_label("Task"), page.get_by_text("You have changed")
    task.select_option(label=FRENCH)
    run(page, CORPUS[0])
    expect(changed).to_be_hidden()
    task.select_option(label="Summarise")
    expect(page.locator("#heading")).to_have_text(f"{FRENCH}: 1 beam, split sentences, protect spans")
    expect(changed).to_be_visible()
    task.select_option(label=FRENCH)
    expect(changed).to_be_hidden()
    text_box(page).fill(CORPUS[1])
    expect(changed).to_be_visible()
