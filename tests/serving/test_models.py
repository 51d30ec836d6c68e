"""Several models on one port: choosing one, sharing the threads, reloading, and the request log."""

import json
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import openai
import psutil
import pytest

from benchmarks.load import serving
from blockdraft.engines.budget import ThreadBudget
from blockdraft.export import export_bundle
from tests.servers import clients, eventually, running
from tests.serving.conftest import PURPOSES, RAW, TEXT
from tests.serving.protocols.test_exchange import tensor
from tests.tiny import CORPUS, save_checkpoint


@pytest.fixture(scope="module")
def site(bundles):
    with running(*bundles.values(), options=RAW, max_requests=3) as site:
        yield site


def completed(client, name, text=TEXT, **fields):
    return client.completions.create(model=name, prompt=text, **fields).choices[0].text


def translated(site, text, **fields):
    return site.http.post("/v2/translate", json={"text": [text], "split_sentences": 0, **fields}).json()


@pytest.mark.parametrize("name", PURPOSES)
def test_each_protocol_chooses_by_name(site, alone, name):
    chat = site.client.chat.completions.create(model=name, messages=[{"role": "user", "content": TEXT}])
    inferred = site.http.post(f"/v2/models/{name}/infer", json={"inputs": [tensor(TEXT)]}).json()
    by_path = site.http.post(f"/models/{name}", json={"inputs": TEXT}).json()
    assert by_path == site.http.post(f"/?model={name}", json={"inputs": TEXT}).json()
    texts = completed(site.client, name), chat.choices[0].message.content, *inferred["outputs"][0]["data"]
    assert {*texts, next(iter(by_path[0].values()))} == {alone(name)}
    assert chat.model == inferred["model_name"] == site.http.get(f"/v2/models/{name}").json()["name"] == name
    assert f'blockdraft_requests_total{{model="{name}",status="200"}}' in site.http.get("/metrics").text


def test_a_missing_or_unknown_name_gets_the_choices(site):
    assert [card.id for card in site.client.models.list()] == list(PURPOSES)
    with pytest.raises(openai.NotFoundError, match=r"en-de.*summariser"):
        completed(site.client, "gpt")
    for path, field in (("/v1/completions", "prompt"), ("/", "inputs")):
        answer = site.http.post(path, json={field: TEXT})
        assert answer.status_code == 400
        assert "Give one as `model`: 'en-de', 'de-en'" in answer.text


@pytest.mark.parametrize(
    ("name", "text", "pair"),
    [
        ("en-de", TEXT, {"target_lang": "DE"}),
        ("fr-en", CORPUS[1], {"source_lang": "FR", "target_lang": "EN-GB"}),
        ("de-en", CORPUS[1], {"target_lang": "EN-US"}),
        ("fr-en", CORPUS[2], {"target_lang": "EN-US"}),
    ],
)
def test_a_pair_chooses_its_model_and_the_text_settles_a_missing_source(site, alone, name, text, pair):
    [translation] = translated(site, text, **pair)["translations"]
    assert translation["text"] == alone(name, text)
    assert translation["detected_source_language"] == name[:2].upper()
    assert site.http.post("/v1/completions", json={"prompt": text} | pair).json()["model"] == name


def test_a_pair_that_no_model_has_or_an_unclear_source_is_refused(site):
    assert "en to de; de to en; fr to en" in translated(site, TEXT, target_lang="JA")["message"]
    assert "from 'FR' into 'DE'" in translated(site, TEXT, source_lang="FR", target_lang="DE")["message"]
    for text in ("OK", TEXT):
        assert "Give `source_lang`" in translated(site, text, target_lang="EN-GB")["message"]
    listed = site.http.get("/v3/languages?resource=translate_text").json()
    assert [each["lang"] for each in listed if each["usable_as_source"]] == ["de", "en", "fr"]


def test_the_source_is_not_guessed_if_a_model_reads_a_language_that_cannot_be_detected(bundles, tiny):
    """mBART-50 reads Burmese, which the detector would take for another language."""
    with running(bundles["de-en"], tiny("mbart50", max_length=14).bundle, options=RAW) as site:
        assert (
            "cannot all be detected. Give `source_lang`"
            in translated(site, CORPUS[1], target_lang="EN")["message"]
        )
        assert translated(site, CORPUS[1], source_lang="DE", target_lang="EN")["translations"]


def test_a_models_own_pair_wins_over_anothers_task_and_over_a_model_of_many(tiny, tmp_path):
    tasks = {
        f"translation_en_to_{code}": {"prefix": f"translate English to {name}: "}
        for code, name in (("de", "German"), ("fr", "French"))
    }
    checkpoint = save_checkpoint(
        tmp_path / "checkpoint", "t5", config={"task_specific_params": tasks}, max_length=4
    )
    pairs = [export_bundle(checkpoint, tmp_path / task[-2:], task=task).folder for task in tasks]
    with running(tiny("mbart50", max_length=14).bundle, *pairs, options=RAW) as site:
        asked = ({"prompt": TEXT, "source_lang": "en", "target_lang": code} for code in ("fr", "de", "ja"))
        assert [site.http.post("/v1/completions", json=each).json()["model"] for each in asked] == [
            "fr",
            "de",
            "bundle",
        ]


def test_the_models_share_one_limit_and_never_compute_at_once(site, alone, monkeypatch):
    inside, overlaps = [], []

    def watched(score):
        def run(*arguments):
            inside.append(None)
            time.sleep(0.001)  # Another loop would get in here.
            overlaps.append(len(inside))
            inside.pop()
            return score(*arguments)

        return run

    for model in site.service.models:
        monkeypatch.setattr(
            verifier := model.generator.runtime.loop.verifier, "score", watched(verifier.score)
        )
    site.gate.clear()
    with ThreadPoolExecutor(3) as pool:
        answers = [pool.submit(completed, site.client, "en-de")]
        eventually(lambda: overlaps)
        answers += (pool.submit(completed, site.client, name) for name in ("de-en", "fr-en"))
        eventually(lambda: site.service.requests == 3)
        with pytest.raises(openai.RateLimitError):
            completed(site.client, "summariser")
        site.gate.set()
        assert [answer.result() for answer in answers] == [*map(alone, ("en-de", "de-en", "fr-en"))]
    assert set(overlaps) == {1}


@pytest.mark.parametrize("passes_per_request", [10_000, 60])
def test_models_share_time_and_not_turns_even_if_one_pauses_between_requests(monkeypatch, passes_per_request):
    budget, turns, clock = ThreadBudget(1), [], [0]
    large, small = Mock(milliseconds=50), Mock(milliseconds=1)
    monkeypatch.setattr("blockdraft.engines.budget.time", Mock(perf_counter=lambda: clock[0] / 1000))

    def work(model):
        while clock[0] < 2000:
            budget.take_turn(model)
            eventually(lambda: len(budget._seconds) == 2 or clock[0] >= 2000)
            turns.append(model)
            clock[0] += model.milliseconds
            if model is small and turns.count(small) % passes_per_request == 0:
                budget.leave(small)
                eventually(lambda: budget._holder is large or clock[0] >= 2000)
        budget.leave(model)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, [large, small]))
    assert 19 <= turns.count(large) <= 22
    assert 900 <= turns.count(small) <= 1050


def test_the_models_share_one_pool_of_threads(bundles):
    def threads(*served):
        with serving(*served, "--threads=6") as (_, process):
            return psutil.Process(process.pid).num_threads()

    assert threads(*bundles.values()) <= threads(bundles["en-de"]) + len(bundles)  # Each has its loop.


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--name=a"], "once for each bundle"),
        (["--name=a", "--name=a"], "Two models are called 'a'. Give each a --name."),
        (["--target-lang=de"], "do not suit summariser"),
        (["--request-log=missing/log"], "Cannot write"),
    ],
)
def test_flags_that_do_not_suit_several_models_are_refused(cli, bundles, flags, cause):
    assert cause in cli("serve", bundles["en-de"], bundles["summariser"], "--port=0", *flags).stderr


def copy_over(new, live):
    """Do as `cp new/* live/` does, which cuts each file before it writes it."""
    shutil.copytree(new, live, dirs_exist_ok=True)


def reloaded(process, lines=1):
    process.send_signal(signal.SIGHUP)
    said = (line for line in process.stderr if not line.startswith(("Using the", "Warnings of")))
    return "".join(next(said) for _ in range(lines))


@pytest.mark.parametrize("backend", ["cpu", "onnxruntime"])
def test_a_served_bundle_may_be_cut_or_deleted(bundles, alone, bundle_copy, backend):
    live = bundle_copy(bundles["en-de"])
    with serving(live, "--threads=1", "--raw", "--drafter=none", f"--backend={backend}") as (port, _):
        client, late = clients(port)[0], {"drafter": "int8" if backend == "cpu" else "copy", "block_size": 4}
        for path in live.iterdir():
            os.truncate(path, 0)
        assert completed(client, "copy") == completed(client, "copy", extra_body=late) == alone("en-de")
        shutil.rmtree(live)
        assert completed(client, "copy", CORPUS[1]) == alone("en-de", CORPUS[1])


def test_sighup_switches_over_under_load_and_a_bad_bundle_leaves_the_old_one(bundles, alone, bundle_copy):
    live, answers, stop = bundle_copy(bundles["de-en"]), [], threading.Event()

    def load(name):
        while not stop.is_set():
            answers.append((name, completed(client, name)))

    with (
        serving(live, bundles["en-de"], "--threads=1", "--raw") as (port, process),
        ThreadPoolExecutor(4) as pool,
    ):
        client, http = clients(port)
        workers = pool.map(load, ["copy", "en-de"] * 2)
        try:
            assert reloaded(process) == "No bundle has changed.\n"
            long = {"max_tokens": 1000, "extra_body": {"min_tokens": 1000, "drafter": "none"}}
            expected = completed(client, "copy", **long)
            stream = client.completions.create(model="copy", prompt=TEXT, stream=True, **long)
            first = next(stream)
            for name in ("fr-en", "de-en", "fr-en"):
                copy_over(bundles[name], live)
                assert reloaded(process) == "Reloaded copy.\n"
                assert completed(client, "copy") == alone(name)
            assert "".join(chunk.choices[0].text for chunk in (first, *stream)) == expected
            copy_over(bundles["de-en"], live)
            for path in live.glob("weights*"):
                os.truncate(path, 9)
            assert "Could not reload copy, so its old version goes on. The bundle" in reloaded(process)
            assert completed(client, "copy") == alone("fr-en")
        finally:
            stop.set()
        list(workers)
        metrics = http.get("/metrics").text
    assert 'blockdraft_reloads_total{model="copy",outcome="loaded"} 3' in metrics
    assert 'blockdraft_reloads_total{model="copy",outcome="failed"} 1' in metrics
    assert {text for name, text in answers if name == "en-de"} == {alone("en-de")}
    assert {text for name, text in answers if name == "copy"} == {alone("de-en"), alone("fr-en")}


def test_a_link_may_be_pointed_at_another_bundle(bundles, alone, tmp_path):
    (link := tmp_path / "current").symlink_to(bundles["de-en"])
    with serving(link, "--threads=1", "--raw", "--name=live") as (port, process):
        link.unlink()
        link.symlink_to(bundles["fr-en"])
        assert reloaded(process) == "Reloaded live.\n"
        assert completed(clients(port)[0], "live") == alone("fr-en")


def test_a_failed_model_spares_the_others_and_a_reload_restores_it(bundles, alone):
    with running(bundles["en-de"], bundles["de-en"], options=RAW) as site:
        site.generator.runtime.loop.verifier.score = None
        with pytest.raises(openai.InternalServerError):
            completed(site.client, "en-de")
        routes = "/health", "/v2/models/en-de/ready", "/v2/models/de-en/ready"
        assert [site.http.get(route).status_code for route in routes] == [503, 400, 200]
        assert completed(site.client, "de-en") == alone("de-en")
        site.hangups.note()
        eventually(lambda: site.http.get("/health").status_code == 200)
        assert completed(site.client, "en-de") == alone("en-de")
        eventually(lambda: not hasattr(site.generator.runtime, "backend"))  # The old one has been freed.


def test_the_request_log_has_a_line_for_each_request_and_no_text(bundles, tmp_path):
    (log := tmp_path / "log").write_text("Earlier.\n")
    secret = {"prompt": ["A secret stays here."] * 2, "user": "secret"}
    with running(bundles["en-de"], bundles["summariser"], request_log=str(log)) as site:
        headers = {"X-Request-Id": "secret"}
        good = site.http.post("/v1/completions?secret", json=secret | {"model": "en-de"}, headers=headers)
        eventually(lambda: log.read_text().count("\n") == 2)
        rotated = log.rename(tmp_path / "log.1")
        bad = site.http.post("/v1/completions", json=secret | {"model": "secret"})
    earlier, *lines = (rotated.read_text() + log.read_text()).splitlines()
    first, second = map(json.loads, lines)
    assert earlier == "Earlier."
    assert "secret" not in "".join(lines)
    assert [first["id"], second["id"]] == [each.headers["x-request-id"] for each in (good, bad)]
    assert good.json()["id"] == f"cmpl-{first['id']}"
    usage = {name: good.json()["usage"][name] for name in ("prompt_tokens", "completion_tokens")}
    expected = {"model": "en-de", "status": 200, "inputs": 2, "warnings": {"untranslated": 2}} | usage
    assert first.items() >= expected.items()
    assert 0 <= first["queue_seconds"] <= first["first_token_seconds"] <= first["seconds"]
    assert second.items() >= {"model": None, "status": 404}.items()


def test_a_request_log_that_nobody_reads_holds_up_nothing(bundles, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    with running(bundles["en-de"], request_log=str(pipe)) as site:
        assert {site.http.post("/v1/completions").status_code for _ in range(400)} == {400}
        assert len(os.read(reader, 1 << 20).splitlines()) < 400  # So the pipe was full.
    os.close(reader)
