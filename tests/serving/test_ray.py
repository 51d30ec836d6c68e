"""These tests run on a real local Ray instance with two replicas."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import openai
import psutil
import pytest

from benchmarks.load import serving
from tests.servers import clients, eventually
from tests.serving.conftest import TEXT
from tests.serving.protocols.test_exchange import PROTOCOLS
from tests.serving.test_models import completed, copy_over, reloaded
from tests.tiny import CORPUS

pytestmark = [
    pytest.mark.large,
    pytest.mark.skipif(psutil.cpu_count() < 2, reason="two replicas need two CPUs"),
]


def test_killing_a_replica_under_load_loses_no_answer_silently(translator):
    references = [result.text for result in translator.generator.generate(CORPUS)]
    answers, failures, stop = [], [], threading.Event()

    def replicas():
        children = psutil.Process(process.pid).children(recursive=True)
        named = [
            child
            for child in children
            if "ServeReplica" in " ".join(child.as_dict(["cmdline"])["cmdline"] or [])
        ]
        return {child.pid for child in named}

    def load(worker):
        for turn in count(worker):
            if stop.is_set():
                return
            try:
                reply = client.completions.create(
                    model="bundle", prompt=CORPUS[turn % 5], stream=worker % 2 == 1
                )
                parts = [chunk.choices[0] for chunk in (reply if worker % 2 else [reply])]
                answers.append(
                    ("".join(part.text for part in parts), references[turn % 5], parts[-1].finish_reason)
                )
            except Exception as error:
                failures.append(error)

    with (
        serving(translator.bundle, "--replicas=2", "--threads=1") as (port, process),
        ThreadPoolExecutor(6) as pool,
    ):
        client, http = clients(port)
        assert [
            http.get(route).status_code for route in ("/", "/ready", "/health", "/metrics", "/v1/models")
        ] == [200] * 5
        with pytest.raises(openai.BadRequestError, match="temperature"):
            client.completions.create(model="bundle", prompt="Hello.", temperature=-1)
        for protocol in PROTOCOLS.values():
            answer = http.post(protocol.path, json=protocol.body(CORPUS[0]))
            assert json.dumps(references[0], ensure_ascii=False) in answer.text
        workers = pool.map(load, range(6))
        try:
            eventually(lambda: len(answers) > 30)
            victim, survivor = replicas()
            psutil.Process(victim).kill()
            eventually(lambda: len(replicas() - {victim}) == 2, 120)
            so_far = len(answers)
            eventually(lambda: len(answers) > so_far + 60)
        finally:
            stop.set()
        list(workers)
        assert survivor in replicas()
        process.terminate()
        assert process.wait(120) == 0
    assert all(text == expected and reason for text, expected, reason in answers)
    assert len(failures) <= 12, failures


def test_replicas_serve_several_models_and_reload_them(bundles, alone, bundle_copy, tmp_path):
    live, log = bundle_copy(bundles["de-en"]), tmp_path / "log"
    flags = "--replicas=2", "--threads=1", "--raw", f"--request-log={log}"
    with serving(live, bundles["en-de"], *flags) as (port, process), ThreadPoolExecutor(8) as pool:
        client, http = clients(port)

        def answers(name):
            return set(pool.map(lambda _: completed(client, name), range(32)))

        assert [answers("copy"), answers("en-de")] == [{alone("de-en")}, {alone("en-de")}]
        deepl = http.post("/v2/translate", json={"text": TEXT, "target_lang": "DE", "split_sentences": 0})
        assert deepl.json()["translations"][0]["text"] == alone("en-de")
        assert http.get("/health", headers={"Host": "evil.example"}).status_code == 403
        copy_over(bundles["fr-en"], live)
        meanwhile = [pool.submit(completed, client, "copy") for _ in range(64)]
        assert reloaded(process) == "Reloaded copy.\n"
        assert {each.result() for each in meanwhile} <= {alone("de-en"), alone("fr-en")}
        assert answers("copy") == {alone("fr-en")}
        (live / "manifest.json").write_text("{")
        assert reloaded(process).startswith("Could not reload copy")
        assert answers("copy") == {alone("fr-en")}
        process.terminate()
        assert process.wait(120) == 0
    assert [json.loads(line)["status"] for line in log.read_text().splitlines()] == [200] * 193


def test_a_large_file_keeps_its_order(cli, translator, tmp_path):
    lines = [f"{CORPUS[index % 5][index % 30 :]} {index}" for index in range(700)]
    lines[300:302] = ["", "word " * 600]
    (source := tmp_path / "source.txt").write_text("\n".join(lines), "utf-8")
    flags = ["generate", translator.bundle, "-i", source, "--unit=line", "--max-new-tokens=5", "--threads=1"]
    done = subprocess.run(
        [sys.executable, "-m", "blockdraft", *flags, "--replicas=2"], capture_output=True, encoding="utf-8"
    )
    assert done.returncode == 1, done.stderr
    assert done.stdout == cli(*flags).stdout
    assert "Line 302: " in done.stderr


def test_a_port_that_is_taken_while_ray_starts_is_named():
    script = """
import socket
from blockdraft import BlockdraftError
from blockdraft.serving.ray_cluster import cluster
from blockdraft.serving.ray_serve import serve_replicas
with socket.create_server(("127.0.0.1", 0)) as taken, cluster(None):
    try:
        serve_replicas([], None, 2, taken.getsockname(), None)
    except BlockdraftError as error:
        print(error)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "Failed to bind to address '127.0.0.1:" in done.stdout, done.stderr
