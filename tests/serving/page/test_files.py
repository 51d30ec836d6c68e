"""What the server gives the page, and what the page may do with it."""

from dataclasses import replace

import pytest
from msgspec import structs
from playwright.sync_api import expect

from blockdraft.bundle.manifest import Purpose
from blockdraft.serving.page.description import describe
from blockdraft.serving.page.examples import ARTICLE, SENTENCES
from tests.serving.page.steps import PHONE, behind_prefix, run, visit
from tests.tiny import CORPUS


def test_markup_stays_text_on_a_phone_behind_a_path_prefix(page, site, monkeypatch):
    markup, join = "<img/src=x/id=intruder>" + "W" * 80, site.generator.tokenizer._join
    monkeypatch.setattr(site.generator.tokenizer, "_join", lambda ids: markup + join(ids))
    behind_prefix(page, "/en-de")
    page.set_viewport_size(PHONE)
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
    task = describe(site.model)["tasks"][0]
    assert task["kind"] == kind
    assert task["example"] == example
