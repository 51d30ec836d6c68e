"""`blockdraft serve` as a process of its own."""

import json
import random
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from typing import get_args

import pytest

from benchmarks.load import serving
from blockdraft.text.notices import Kind
from tests.servers import clients
from tests.tiny import CORPUS

# Each kind of request has a frequency, the fields that it adds, and the status that it gets.
KINDS = {
    "good": (200, {}, 200),
    "left": (50, {"max_tokens": 99}, None),
    "cut": (40, {}, 400),
    "unknown": (40, {"secret": 1}, 400),
    "too long": (20, {"prompt": "secret " * 600}, 400),
    "long": (4, {"prompt": "secret " * 600, "truncate": True}, 200),
    "paragraph": (
        20,
        {"prompt": "Good morning! A secret 🎉. " * 2, "split_sentences": True, "stop": "e"},
        200,
    ),
    "lossy": (20, {"prompt": "Great job! 🎉 See you tomorrow 👋", "spans": True}, 200),
    "backtracking": (4, {"prompt": "translate a to b: Wow" + "!" * 100 + " " * 1800}, 200),
    "spaces": (1, {"prompt": "translate a to b: Wow!" + " " * 199_000, "truncate": True}, 200),
    "sentences": (1, {"prompt": ["A! " * 65_000] * 5, "split_sentences": True}, 400),
    "beams": (10, {"num_beams": 3, "n": 2, "logprobs": 1}, 200),
    "sampled": (10, {"temperature": 1, "n": 2}, 200),
}


def send(port, kind, seed):
    """Send a request of this kind, and check that its answer is whole and has the expected status."""
    rng, (_, fields, status) = random.Random(seed), KINDS[kind]
    texts = [rng.choice(CORPUS)[: rng.randint(1, 80)] + f" secret{seed}" for _ in range(rng.randint(1, 2))]
    request = {"prompt": texts, "max_tokens": rng.randint(1, 6), "stream": rng.random() < 0.5} | fields
    body = json.dumps(request)[: -1 if kind == "cut" else None]
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST", "/v1/completions?secret", body.encode())
        if kind != "left":
            response = connection.getresponse()
            assert response.status == status, kind
            assert response.read().endswith((b"}", b"[DONE]\n\n")), kind


def beside_counts(log):
    return re.sub(rf"Warnings of the kind ({'|'.join(get_args(Kind))}) so far: \d+\.\n", "", log)


def test_no_text_is_logged(translator):
    with serving(translator.bundle, "--threads=1") as (port, process):
        for seed, kind in enumerate([*KINDS] * 2):
            send(port, kind, seed)
        process.terminate()
        assert process.wait(60) == 0
        assert beside_counts(process.stderr.read()) == ""


def test_sigterm_lets_a_stream_finish(tiny):
    with serving(tiny("t5", max_length=14).bundle, "--threads=1") as (port, process):
        settings = {"max_tokens": 300, "stream": True, "extra_body": {"min_tokens": 300}}
        stream = clients(port)[0].completions.create(model="bundle", prompt=CORPUS * 4, **settings)
        next(stream)
        assert "blockdraft_open_inputs 20" in clients(port)[1].get("/metrics").text
        process.terminate()
        assert Counter(chunk.choices[0].finish_reason for chunk in stream)["length"] == 20
        assert process.wait(60) == 0


@pytest.mark.large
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
