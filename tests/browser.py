"""Headless Chromium, from PATH."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright


@contextmanager
def open_page(address):
    """The page, and the addresses that it has asked for. A script error fails the test."""
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    if (program := next(found, None)) is None:
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program, args=["--disable-quic", "--disable-gpu"]
        )
        page, requests, errors = browser.new_page(), [], []
        page.on("request", lambda it: requests.append(it.url))
        page.on("pageerror", lambda it: errors.append(it))
        page.goto(address)
        yield page, requests
        browser.close()
    assert not errors
