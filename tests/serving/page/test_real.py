"""A real translator, with every control left as the page sets it."""

import re

import pytest

from blockdraft import Options
from tests.servers import running
from tests.serving.page.steps import (
    behind_prefix,
    outputs,
    reference,
    run,
    set_server,
    visit,
)

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def site(published):
    with running(published("google-t5/t5-small", task="translation_en_to_de").bundle) as site:
        yield site


def test_a_paragraph_keeps_every_sentence_and_line_break(page, site):
    text = "Hi team! The build is broken again. Could someone take a look?\n\nOil is expensive. Thanks 🙏"
    page.goto(f"http://127.0.0.1:{site.port}/")
    assert "the same text" in run(page, text)
    drafted, plain = outputs(page)
    assert drafted == plain == reference(site, text, raw=False).text
    assert re.fullmatch(r".*Team! .*wieder.*\. .*jemand.*\?\n\nÖl ist teuer\. .*Dank.* 🙏", drafted)


def test_markup_comes_through_as_text_behind_a_path_prefix(page, site):
    text = "Hello <b>{name}</b>, see https://example.com/orders?id=42 😀"
    behind_prefix(page, "/en-de")
    page.goto(f"http://127.0.0.1:{site.port}/en-de/")
    assert "the same text" in run(page, text)
    for output in outputs(page):
        assert output.startswith("Hallo")
        for span in ("<b>{name}</b>", "https://example.com/orders?id=42", "😀"):
            assert output.count(span) == 1
    assert page.locator(".output b").count() == 0

    page.locator("summary").click()
    page.get_by_label("Raw").check()
    run(page, text)
    assert outputs(page) == [reference(site, text, raw=True).text] * 2
    assert "{name}" not in outputs(page)[0]


def test_a_clean_text_passes_a_strict_server_and_logs_no_warning(page, site, monkeypatch, caplog):
    set_server(site, monkeypatch, options=Options(strict=True))
    visit(page, site)
    assert "the same text" in run(page, "The ferry to the island leaves at noon. Tickets are sold on board.")
    assert "warnings" not in caplog.text
