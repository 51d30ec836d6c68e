"""Browser tests run headless Chromium, which must be on PATH."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright


@contextmanager
def chromium():
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    if (program := next(found, None)) is None:
        pytest.skip("Chromium is not on PATH")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(
            executable_path=program, args=["--disable-quic", "--disable-gpu"]
        ) as browser,
    ):
        yield browser


@contextmanager
def new_page(browser, **settings):
    """Yield a blank page and the addresses that it has asked for. A script error fails the test."""
    with browser.new_page(**settings) as page:
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda said: "Content Security Policy" in said.text and errors.append(said.text))
        yield page, requests
    assert not errors


@contextmanager
def open_page(address):
    """Open the address in a browser of its own, and yield what `new_page` does."""
    with chromium() as browser, new_page(browser) as (page, requests):
        page.goto(address)
        yield page, requests
