"""`blockdraft serve` as a process of its own."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import psutil

from benchmarks.load import serving
from tests.servers import clients
from tests.tiny import CORPUS


def test_memory_levels_off_over_5000_mixed_requests_and_no_text_is_logged(translator):
    def send(seed):
        rng, connection = random.Random(seed), HTTPConnection("127.0.0.1", port, timeout=60)
        texts = [
            rng.choice(CORPUS)[: rng.randint(1, 80)] + f" secret{seed}" for _ in range(rng.randint(1, 2))
        ]
        request = {"prompt": texts, "max_tokens": rng.randint(1, 6), "stream": rng.random() < 0.5}
        kind = rng.choices(["good", "left", "cut", "sampled", "long"], [12, 3, 2, 2, 1])[0]
        request |= {
            "sampled": {"temperature": 1},
            "long": {"prompt": "secret " * 600},
            "left": {"max_tokens": 99},
        }.get(kind, {})
        connection.request(
            "POST", "/v1/completions?secret", json.dumps(request)[: -1 if kind == "cut" else None].encode()
        )
        response = None if kind == "left" else connection.getresponse()
        is_whole = response is None or response.read().endswith((b"}", b"[DONE]\n\n"))
        connection.close()
        return kind, response and response.status, is_whole

    with (
        serving(translator.bundle, "--threads=1") as (port, process),
        ThreadPoolExecutor(16) as pool,
    ):
        outcomes = Counter(pool.map(send, range(700)))
        warm = psutil.Process(process.pid).memory_info().rss
        outcomes.update(pool.map(send, range(700, 5700)))
        assert psutil.Process(process.pid).memory_info().rss < 1.05 * warm
        process.terminate()
        assert (process.wait(60), process.stderr.read()) == (0, "")
    refused = {(kind, 400, True) for kind in ("cut", "sampled", "long")}
    assert outcomes.keys() == {("good", 200, True), ("left", None, True), *refused}


def test_sigterm_lets_a_stream_finish(tiny):
    with serving(tiny("t5", max_length=14).bundle, "--threads=1") as (port, process):
        settings = {"max_tokens": 300, "stream": True, "extra_body": {"min_tokens": 300}}
        stream = clients(port)[0].completions.create(model="bundle", prompt=CORPUS * 4, **settings)
        next(stream)
        assert "blockdraft_open_inputs 20" in clients(port)[1].get("/metrics").text
        process.terminate()
        assert Counter(chunk.choices[0].finish_reason for chunk in stream)["length"] == 20
        assert process.wait(60) == 0


def test_32_clients_of_a_process_get_the_librarys_answers(translator):
    texts = [CORPUS[index % 5][index // 5 :] for index in range(32)]
    serial = [translator.generator.generate(text)[0].text for text in texts]

    def ask(text, stream):
        reply = client.completions.create(model="bundle", prompt=text, stream=stream)
        return "".join(chunk.choices[0].text for chunk in (reply if stream else [reply]))

    with serving(translator.bundle, "--threads=1") as (port, _), ThreadPoolExecutor(32) as pool:
        client = clients(port)[0]
        for stream in (False, True):
            assert list(pool.map(ask, texts, [stream] * 32)) == serial
