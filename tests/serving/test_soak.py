"""A long run of good and hostile requests to three models, with reloads."""

import json
import random
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import psutil
import pytest

from benchmarks.load import serving
from blockdraft.export import export_bundle
from tests.servers import exchange, posted
from tests.serving.hostile import completion, hostile
from tests.serving.protocols.test_exchange import PROTOCOLS
from tests.serving.test_models import copy_over, reloaded
from tests.tiny import CORPUS

pytestmark = pytest.mark.large

REQUESTS, ROUNDS, RELOADS, DISTINCT = 20_000, 40, 10, 600
PREFIXES = {
    "en-de": "translate English to German: ",
    "en-fr": "translate English to French: ",
    "summariser": "summarize: ",
}
# Each kind of good request has a frequency, and the fields that it adds.
KINDS = [
    (200, {}),
    (40, {"raw": True, "stream": True}),
    (2, {"prompt": "secret " * 600, "truncate": True}),
    (15, {"prompt": "Good morning! A secret 🎉. " * 2, "stop": "e", "logprobs": 0}),
    (15, {"prompt": "Great job! 🎉 See you {when} 👋", "stream": True}),
    (1, {"prompt": "Wow!" + " " * 199_000, "truncate": True}),
    (10, {"num_beams": 3, "n": 2, "logprobs": 1}),
    (10, {"temperature": 1, "n": 2, "seed": 1}),
]


@pytest.fixture(params=["tiny", pytest.param("t5-small", marks=pytest.mark.real)])
def live(request, tiny, tmp_path):
    checkpoint = tiny("t5", max_length=14).checkpoint if request.param == "tiny" else "google-t5/t5-small"
    return [export_bundle(checkpoint, tmp_path / name, prefix=text).folder for name, text in PREFIXES.items()]


def good_request(rng):
    name, text = (
        rng.choice([*PREFIXES]),
        f"{rng.choice(CORPUS)[: rng.randint(1, 40)]} secret{rng.randrange(999)}",
    )
    fields = {"max_tokens": rng.randint(1, 6), "raw": rng.random() < 0.5}
    protocol = rng.choice([*PROTOCOLS])
    if protocol == "kserve":
        return posted(f"/v2/models/{name}/infer", PROTOCOLS[protocol].body(text, **fields))
    if protocol == "deepl" and name != "summariser":
        return posted("/v2/translate", PROTOCOLS[protocol].body(text, target_lang=name[-2:], **fields))
    if protocol in ("chat", "huggingface"):
        return posted(PROTOCOLS[protocol].path, PROTOCOLS[protocol].body(text, model=name, **fields))
    [(_, added)] = rng.choices(KINDS, [weight for weight, _ in KINDS])
    return completion(**{"prompt": text, "model": name} | fields | added)


def answer_to(port, request):
    """Return the answer without what differs between runs. A stream gives its joined text."""
    status, body = exchange(port, request)
    assert status == 200, body
    if body.startswith(b"data: "):
        *events, done = body.removeprefix(b"data: ").split(b"\n\ndata: ")
        assert done == b"[DONE]\n\n"
        return "".join(json.loads(event)["choices"][0]["text"] for event in events)
    answer = json.loads(body)
    for choice in answer.get("choices", ()) if isinstance(answer, dict) else ():
        choice.pop("warnings", None)  # After a stop string, these are of as much as has been decoded.
    return answer | {"id": None, "created": None} if isinstance(answer, dict) else answer


def test_20000_mixed_requests_and_ten_reloads_leave_memory_level_and_answers_as_alone(live, tmp_path):
    rng, log, memory = random.Random(0), tmp_path / "log", []
    good, bad = [good_request(rng) for _ in range(DISTINCT)], list(hostile("en-de").values())

    def send(seed):
        own = random.Random(seed)
        if (draw := own.random()) < 0.03:
            request, status, _ = own.choice(bad)
            assert exchange(port, request)[0] == status
        elif draw < 0.1:  # This client leaves without its answer.
            with socket.create_connection(("127.0.0.1", port)) as connection:
                connection.sendall(completion(f"A secret {seed}", model="en-fr", min_tokens=99))
        else:
            assert answer_to(port, good[index := own.randrange(DISTINCT)]) == alone[index]

    with serving(*live, f"--request-log={log}") as (port, process), ThreadPoolExecutor(16) as pool:
        alone, size = [answer_to(port, request) for request in good], REQUESTS // ROUNDS
        for number in range(ROUNDS):
            sent = pool.map(send, range(number * size, (number + 1) * size))
            if number % (ROUNDS // RELOADS) == 1:
                new = shutil.copytree(bundle := live[number % 3], tmp_path / f"new-{number}")
                manifest = json.loads((new / "manifest.json").read_text())
                (new / "manifest.json").write_text(
                    json.dumps(manifest | {"versions": {"round": str(number)}})
                )
                copy_over(new, bundle)
                shutil.rmtree(new)
                assert reloaded(process) == f"Reloaded {bundle.name}.\n"
            list(sent)
            memory.append(psutil.Process(process.pid).memory_info().rss)
        print("Resident MB:", [round(each / 1e6) for each in memory])
        # One reading depends on the requests just before it. The first five are the warm-up.
        early, late = median(memory[5:15]), median(memory[-10:])
        assert late < max(1.05 * early, early + 15e6)
        process.terminate()
        assert process.wait(60) == 0
        assert "secret" not in process.stderr.read() + log.read_text()
    statuses = [json.loads(line)["status"] for line in log.read_text().splitlines()]
    assert statuses.count(200) > 0.9 * REQUESTS
    assert max(statuses) < 500
