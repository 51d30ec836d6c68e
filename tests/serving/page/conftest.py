"""The page is tested in a real browser, against real servers."""

import pytest
from playwright.sync_api import expect

from blockdraft import Options
from tests.browser import chromium, new_page
from tests.servers import running

# Every run seems slow, so a race has one round.
SLOW_CLOCK = "let readings = 0; performance.now = () => 1000 * readings++"

expect.set_options(timeout=20_000)


@pytest.fixture(scope="package")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="package")
def site(tiny):
    """The server's default is raw, since a random model's translations would all fail their checks."""
    bundle = tiny("mbart50", max_length=14).bundle
    with running(bundle, options=Options(raw=True), max_inputs=20, max_body_bytes=20_000) as site:
        yield site


@pytest.fixture
def page(browser, site):
    """With reduced motion, a race shows its end at once."""
    with new_page(browser, reduced_motion="reduce") as (page, requests):
        page.add_init_script(SLOW_CLOCK)
        yield page
    site.gate.set()
    assert all(url.removeprefix("blob:").startswith("http://127.0.0.1:") for url in requests)
