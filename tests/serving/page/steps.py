"""What a user does on the page, and what a test does to the server behind it."""

import json
from dataclasses import replace

from playwright.sync_api import expect

from blockdraft import Options
from tests.drafters import Scripted

GERMAN = {"target_lang": "de_DE"}  # what the page starts with
REPEATER = Scripted(lambda sequence: sequence.tokens[-1:] * 4)  # whatever earlier requests were
PHONE = {"width": 320, "height": 568}


def text_box(page):
    return page.get_by_label("Text", exact=True)


def notes(page):
    return page.get_by_role("listitem").all_text_contents()


def behind_prefix(page, prefix):
    """Act as a proxy that serves the site under a path prefix, and nowhere else."""
    page.route("**/*", lambda route: route.abort())
    page.route(f"**{prefix}/**", lambda route: route.continue_(url=route.request.url.replace(prefix, "", 1)))


def answer_with(page, choices):
    """Answer every completion with these choices, for results that no tiny model gives."""
    event = {"choices": choices, "usage": {"completion_tokens": 9}}
    body = f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n"
    page.route("**/v1/completions", lambda route: route.fulfill(body=body))


def visit(page, site, path="/"):
    page.goto(f"http://127.0.0.1:{site.port}{path}")
    expect(page.get_by_role("heading", level=1)).to_contain_text("bundle")
    page.locator("summary").click()


def start(page, text):
    text_box(page).fill(text)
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


def reference(site, text, **options):
    return site.generator.generate(text, Options(**{"raw": True} | options))[0]


def set_server(site, monkeypatch, **settings):
    if "options" in settings:
        monkeypatch.setattr(site.model, "options", settings["options"])
    monkeypatch.setattr(site.service, "settings", replace(site.service.settings, **settings))


def hold_plain_run(site, monkeypatch):
    """The verifier stops once the warm-up and the first drafted run are over."""
    prepare = site.generator.prepare

    def holding(texts, options, **settings):
        if options.drafter == "none" and options.max_new_tokens is None:
            site.gate.clear()
        return prepare(texts, options, **settings)

    monkeypatch.setattr(site.generator, "prepare", holding)
