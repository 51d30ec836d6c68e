"""No client can take the server. The limits are those that `docs/serving.md` lists."""

import json
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from http.client import HTTPResponse, IncompleteRead
from pathlib import Path

import psutil
import pytest

from benchmarks.load import serving
from blockdraft import Options
from tests.servers import eventually, exchange, posted, running
from tests.serving.hostile import completion, hostile

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads and limits memory as Linux does")

ROUTE = "/v1/completions"
# The model is never asked for these, so the answer of several megabytes comes at once.
LARGE_ANSWER = posted(ROUTE, {"prompt": ["-" * 190_000] * 50})


@pytest.fixture(scope="module")
def bundle(tiny):
    return tiny("t5", max_length=14).bundle


@pytest.fixture(scope="module")
def capped(bundle):
    """This is a server's port and process. It may allocate 300 MB more than it has at the start."""
    with serving(bundle, "--threads=1", "--prefix=translate English to German: ") as (port, process):
        server = psutil.Process(process.pid)
        server.rlimit(resource.RLIMIT_DATA, (server.memory_info().data + 300_000_000,) * 2)
        yield port, server
        process.terminate()
        assert process.wait(60) == 0
        assert "secret" not in (log := process.stderr.read())
        assert len(log.splitlines()) < 10


def peak_growth(server, work):
    folder = Path(f"/proc/{server.pid}")
    (folder / "clear_refs").write_text("5")  # This resets the peak.
    before = server.memory_info().rss
    work()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", (folder / "status").read_text())[1]) - before


@pytest.mark.parametrize("kind", hostile("bundle"))
def test_ten_times_a_limit_is_refused_in_little_memory(capped, kind):
    (port, server), (request, status, words) = capped, hostile("bundle")[kind]

    def send():
        answer = exchange(port, request)
        assert answer[0] == status
        assert words in answer[1].decode()

    assert peak_growth(server, send) < 60e6
    assert exchange(port, completion())[0] == 200


def test_60_mb_of_headers_get_their_answer_and_cost_nothing(capped):
    port, server = capped
    request = b"GET /health HTTP/1.1\r\nHost: localhost\r\n" + b"X: %b\r\n" % (b"a" * 995) * 60_000 + b"\r\n"
    statuses = []
    assert peak_growth(server, lambda: statuses.append(exchange(port, request)[0])) < 10e6
    assert statuses == [431]


def test_the_most_bad_words_for_the_most_prompts_fit_in_little_memory(capped):
    words = [f"{index:03b}".replace("0", "a").replace("1", "e") + " t a" * 6 for index in range(256)]
    request, statuses = completion(["Hi"] * 1024, bad_word=words, max_tokens=1, raw=True), []
    assert peak_growth(capped[1], lambda: statuses.append(exchange(capped[0], request)[0])) < 60e6
    assert statuses == [200]


def test_what_users_really_send_is_within_the_limits(capped):
    row = '<tr>\n  <td class="a"><a href="/b">Ferry &amp; bus</a></td>\n  <td>{price} €</td>\n</tr>\n'
    fields = {"text": row * 1000, "target_lang": "DE", "tag_handling": "html", "raw": True, "max_tokens": 2}
    assert exchange(capped[0], posted("/v2/translate", fields, Cookie="a" * 16_000))[0] == 200


def test_work_stops_between_texts_once_the_client_has_left(bundle, monkeypatch):
    with running(bundle) as site:
        read, texts = site.generator.tasks.from_text, []

        def until_it_has_left(text, *given, **named):
            texts.append(text)
            eventually(lambda: not site.service.requests)
            return read(text, *given, **named)

        monkeypatch.setattr(site.generator.tasks, "from_text", until_it_has_left)
        with socket.create_connection(("127.0.0.1", site.port)) as connection:
            connection.sendall(
                completion(["-" * 5000] * 100)
            )  # These have no source, at which it would stop.
            eventually(lambda: texts)
        eventually(lambda: not site.service.requests)
        assert exchange(site.port, posted("/v2/languages", b""))[0] == 200
    assert len(texts) == 1


def test_a_limit_on_tokens_holds_for_each_source_whatever_a_request_allows(bundle):
    with running(bundle, max_tokens=20, options=Options(raw=True)) as site:
        fields = {"prompt": "One. Two. Three.", "max_tokens": 200, "bad_word": "a", "split_sentences": True}
        answer = site.http.post(ROUTE, json=fields).json()
        assert answer["choices"][0]["finish_reason"] == "length"
        assert 20 < answer["usage"]["completion_tokens"] <= 60


def test_idle_connections_make_way_for_a_client_with_a_request(bundle, monkeypatch):
    monkeypatch.setattr("blockdraft.serving.connections.MAX_CONNECTIONS", 20)
    with running(bundle) as site, ExitStack() as stack:
        site.gate.clear()
        busy, *idle = (
            stack.enter_context(socket.create_connection(("127.0.0.1", site.port), 60)) for _ in range(2)
        )
        busy.sendall(completion())
        eventually(lambda: site.service.requests)
        idle += (
            stack.enter_context(socket.create_connection(("127.0.0.1", site.port), 60)) for _ in range(200)
        )
        assert site.http.get("/health").status_code == 200
        eventually(lambda: len(site.server.server_state.connections) <= 20, 5)
        site.gate.set()
        assert busy.recv(12) == b"HTTP/1.1 200"


def slow_reader(port):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16_384)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", port))
    connection.sendall(LARGE_ANSWER)
    (response := HTTPResponse(connection)).begin()
    connection.close()  # The response keeps it open.
    return response


def test_sigterm_waits_for_a_slow_reader(bundle):
    with serving(bundle, "--threads=1", "--max-body-bytes=10000000") as (port, process):
        with slow_reader(port) as response:
            start = response.read(1000)
            process.terminate()
            time.sleep(3)
            assert len(json.loads(start + response.read())["choices"]) == 50
        assert process.wait(60) == 0


def test_a_reader_that_stops_is_dropped_at_its_deadline(bundle):
    with running(bundle, max_body_bytes=10_000_000, timeout=4) as site, slow_reader(site.port) as response:
        assert response.status == 200
        assert site.service.requests == 1
        eventually(lambda: not site.service.requests and not site.server.server_state.connections)
        with pytest.raises((IncompleteRead, ConnectionError)):
            response.read()


def test_a_second_signal_does_not_wait(bundle):
    with serving(bundle, "--threads=1", "--max-body-bytes=10000000") as (port, process), slow_reader(port):
        process.send_signal(signal.SIGTERM)
        eventually(lambda: exchange(port, completion())[0] == 503)
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0


@pytest.mark.parametrize("key", ["", " \n"])
def test_an_empty_key_is_refused_at_the_start(bundle, key):
    command = [sys.executable, "-m", "blockdraft", "serve", bundle, "--port=0"]
    environment = os.environ | {"BLOCKDRAFT_API_KEY": key}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert "BLOCKDRAFT_API_KEY is set but empty" in done.stderr
