"""A damaged answer is counted and logged, since some clients drop its warning, and `strict` fails it."""

import asyncio

import pytest
from prometheus_client.parser import text_string_to_metric_families

from blockdraft.serving.exchange import Exchange
from tests.servers import running

SECRET = "The secret ferry leaves at noon."


@pytest.fixture(scope="module")
def site(tiny):
    """A random translator, whose every attempt fails the checks."""
    with running(tiny("marian").bundle) as site:
        yield site


def counted(site):
    """Ask the server, since this thread could read the registry before the server's has written it."""
    families = text_string_to_metric_families(site.http.get("/metrics").text)
    (count,) = (
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == "blockdraft_warnings_total" and sample.labels["kind"] == "untranslated"
    )
    return count


def test_warnings_are_counted_by_kind_and_logged_without_the_text(tiny, caplog):
    with running(tiny("marian").bundle) as site:
        answer = site.http.post("/v2/translate", json={"text": [SECRET] * 9, "target_lang": "DE"}).json()
        assert [each["text"] for each in answer["translations"]] == [SECRET] * 9
        assert counted(site) == 9
        for _ in range(8):
            site.http.post("/v1/completions", json={"prompt": SECRET})
        assert "secret" not in caplog.text + site.http.get("/metrics").text
    assert [message for message in caplog.messages if "untranslated" in message] == [
        f"Warnings of the kind untranslated so far: {count}." for count in (9, 16)
    ]


def test_strict_fails_an_answer_with_a_warning_and_streams_none_of_it(site):
    before, fields = counted(site), {"prompt": f"{SECRET} {SECRET}", "strict": True}
    refused = site.http.post("/v1/completions", json=fields)
    assert refused.status_code == 422
    assert "`strict`" in refused.json()["error"]["message"]
    assert counted(site) == before + 1
    assert '"choices"' not in site.http.post("/v1/completions", json=fields | {"stream": True}).text


def test_a_refusal_is_counted_before_it_is_sent(site, monkeypatch):
    refuse = Exchange._refuse

    async def refuse_and_linger(exchange, response):
        await refuse(exchange, response)
        await asyncio.sleep(0.5)

    monkeypatch.setattr(Exchange, "_refuse", refuse_and_linger)
    before = counted(site)
    fields, headers = {"prompt": SECRET, "strict": True}, {"Connection": "close"}
    assert site.http.post("/v1/completions", json=fields, headers=headers).status_code == 422
    assert counted(site) == before + 1
