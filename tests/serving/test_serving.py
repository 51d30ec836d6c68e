import json
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPResponse

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from blockdraft import Chunk, Result
from blockdraft.errors import EngineError
from blockdraft.generator import long_text_pool
from blockdraft.serving.choice import Choice
from blockdraft.text.streaming import Span
from tests.servers import eventually, running
from tests.tiny import CORPUS

ROUTE = "/v1/completions"


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("t5", max_length=14)


@pytest.fixture(scope="module")
def references(model):
    return [model.tokenizer.decode(model.greedy(text), skip_special_tokens=True).strip() for text in CORPUS]


@pytest.fixture(scope="module")
def site(model):
    with running(model.bundle, max_inputs=10, max_body_bytes=50_000) as site:
        yield site


def complete(site, prompt, **settings):
    return site.client.completions.create(model="bundle", prompt=prompt, **settings)


def begin(site, body, declared=None):
    """Send a request, and return its connection without reading the answer."""
    connection = socket.create_connection(("127.0.0.1", site.port), timeout=60)
    length = (
        "Transfer-Encoding: chunked" if declared == "chunked" else f"Content-Length: {declared or len(body)}"
    )
    connection.sendall(f"POST {ROUTE} HTTP/1.1\r\nHost: here\r\n{length}\r\n\r\n".encode() + body)
    return connection


def answer_to(connection):
    with connection:
        (response := HTTPResponse(connection)).begin()
        return response.status, response.read().decode()


def metrics(site):
    """Return the samples of a server that has one model, by their names and their other labels."""
    families = text_string_to_metric_families(site.http.get("/metrics").text)
    return {
        (sample.name, *(value for label, value in sample.labels.items() if label != "model")): sample.value
        for family in families
        for sample in family.samples
    }


def test_the_official_client_gets_text_usage_and_reasons(site, model, references):
    [card] = site.client.models.list()
    assert site.client.models.retrieve(card.id) == card
    done = complete(site, CORPUS, temperature=0, top_p=1, n=1, seed=3, user="u")
    assert [(choice.index, choice.text) for choice in done.choices] == list(enumerate(references))
    assert done.usage.prompt_tokens == sum(len(model.tokenizer(text).input_ids) for text in CORPUS)
    assert done.usage.completion_tokens == sum(len(model.greedy(text)) for text in CORPUS)
    short = complete(site, CORPUS[0], max_tokens=3)
    assert short.choices[0].finish_reason == "length"
    assert short.usage.completion_tokens == 3
    assert complete(site, " - ").choices[0].text == " - "


def test_streams_join_to_the_whole_for_each_input(site, references):
    *chunks, last = complete(site, CORPUS, stream=True, stream_options={"include_usage": True})
    parts = [chunk.choices[0] for chunk in chunks]
    assert ["".join(part.text for part in parts if part.index == index) for index in range(5)] == references
    assert sorted(part.index for part in parts if part.finish_reason) == list(range(5))
    assert last.usage == complete(site, CORPUS).usage


def test_a_stop_string_ends_the_text_before_it(site, references):
    stop = references[0][6:9]
    whole = complete(site, CORPUS[0], stop=["never", stop])
    streamed = "".join(chunk.choices[0].text for chunk in complete(site, CORPUS[0], stop=stop, stream=True))
    assert whole.choices[0].text == streamed == references[0].partition(stop)[0]
    assert whole.choices[0].finish_reason == "stop"
    assert whole.usage.completion_tokens < 13


@pytest.mark.parametrize("search", [{}, {"num_beams": 2}])
@pytest.mark.parametrize("stop", [None, "\n"])
def test_the_score_after_a_stop_is_that_of_the_tokens_returned_whatever_is_drafted(site, search, stop):
    prompt, fields = "\n\n".join(CORPUS[:3]), {"split_sentences": True} | search
    whole = complete(site, prompt, logprobs=0, extra_body=fields).choices[0]
    seen = []
    for drafting in ({"drafter": "none"}, {"drafter": "int8", "block_size": 12}, {}):
        for stream in (False, True):
            settings = {"stop": stop or whole.text[6:9], "stream": stream, "extra_body": fields | drafting}
            reply = complete(site, prompt, logprobs=0, **settings)
            parts = [chunk.choices[0] for chunk in (reply if stream else [reply])]
            logprobs = [each for part in parts for each in part.logprobs.token_logprobs]
            assert logprobs == whole.logprobs.token_logprobs[: len(logprobs)]
            assert parts[-1].score == pytest.approx(sum(logprobs))
            seen.append(len(logprobs))
    assert len(set(seen)) == 1
    assert 0 < seen[0] <= 13
    if search:  # A beam has a score even without log-probabilities.
        bare = complete(site, prompt, stop=settings["stop"], extra_body=fields).choices[0]
        assert bare.score == pytest.approx(sum(logprobs))


@given(
    pieces=st.lists(st.text("ab", max_size=3), max_size=8),
    stops=st.lists(st.text("ab", min_size=1, max_size=4), max_size=3),
)
def test_where_a_stop_cuts_does_not_depend_on_the_chunks(model, pieces, stops):
    def sent(chunks):
        choice, text = Choice(0, stops, model.generator.tokenizer), ""
        for chunk in [*(Chunk(piece, []) for piece in chunks), Chunk("", [], Result(finish_reason="length"))]:
            text += "" if choice.finish_reason else (choice.take(chunk) or {"text": ""})["text"]
        return text

    assert any(stop in "".join(pieces) for stop in stops) or sent(pieces) == "".join(pieces)
    assert sent(pieces) == sent(["".join(pieces)]) == sent("".join(pieces))
    assert not any(stop in sent(pieces) for stop in stops)


def test_32_clients_get_the_answers_of_a_serial_run(trained):
    extras = [{}, {"drafter": "none"}, {"block_size": 3}, {"beta": 4, "tau": 5}]
    requests = [
        {"prompt": CORPUS[index % 5][index:], "max_tokens": 9 + index, "extra_body": extras[index % 4]}
        for index in range(32)
    ]
    with running(trained("step")[0]) as site, ThreadPoolExecutor(32) as pool:

        def whole(request):
            return complete(site, **request).choices[0].text

        def streamed(request):
            return "".join(chunk.choices[0].text for chunk in complete(site, **request, stream=True))

        serial = list(map(whole, requests))
        for way in (whole, streamed):
            site.gate.clear()
            answers = pool.map(way, requests)
            eventually(lambda: site.service.requests == 32)
            site.gate.set()
            assert list(answers) == serial
        seen = metrics(site)
    assert seen["blockdraft_batch_size_bucket", "16.0"] < seen["blockdraft_batch_size_count",]
    for name in ("request_seconds", "queue_seconds", "first_token_seconds", "tokens_per_pass"):
        assert seen[f"blockdraft_{name}_count",] == 96


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": -1},
        {"top_p": 1.5},
        {"n": 200},
        {"logprobs": 99},
        {"length_penalty": 2},
        {"target_prefix": ["a", "b"]},
        {"echo": True},
        {"suffix": "x"},
        {"logit_bias": {"5": 1}},
        {"frequency_penalty": 1},
        {"max_tokens": 0},
        {"max_tokens": 99999},
        {"stop": ""},
        {"num_beams": 99},
        {"beta": 99},
        {"tau": -1},
        {"drafter": "psychic"},
        {"block_size": 200},
        {"source_lang": "de"},
        {"top_k": "many"},
        {"bad_word": ["a"] * 257},
        {"batch_size": 64},
        {"prompt": [[1, 2]]},
        {"prompt": []},
        {"prompt": ["x"] * 11},
        {"prompt": ["fine", "word " * 600]},
    ],
)
def test_what_cannot_be_honoured_is_a_400_that_names_it(site, settings):
    with pytest.raises(openai.BadRequestError) as caught:
        complete(site, "Hello.", extra_body=settings)
    assert [caught.value.param] == list(settings)
    assert "--" not in caught.value.message


def test_other_errors_have_openais_form(site):
    with pytest.raises(openai.NotFoundError, match="'bundle' alone"):
        site.client.completions.create(model="gpt", prompt="Hello.")
    with pytest.raises(openai.NotFoundError, match="Use POST /v1/completions"):
        site.client.embeddings.create(model="bundle", input="Hello.")
    for body in (b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b'{"a":' * 9000):
        response = site.http.post(ROUTE, content=body)
        assert response.status_code == 400
        assert response.json()["error"]["type"] == "invalid_request_error"


def test_the_size_limit_holds_before_the_body_has_arrived(site):
    assert answer_to(begin(site, b"", 50_001))[0] == 413
    assert answer_to(begin(site, b"%x\r\n%b\r\n" % (50_001, b" " * 50_001), "chunked"))[0] == 413


def test_a_full_queue_refuses_at_once_and_recovers(model, references):
    with running(model.bundle, max_requests=3, max_inputs=4, max_queued_inputs=6) as site:
        site.gate.clear()
        held = [begin(site, json.dumps({"prompt": CORPUS[:count]}).encode()) for count in (4, 1)]
        eventually(lambda: metrics(site)["blockdraft_open_inputs",] == 5)
        with pytest.raises(openai.RateLimitError, match="queue of 6"):
            complete(site, CORPUS[:2])
        held.append(begin(site, b'{"prompt": "x"}'))
        eventually(lambda: site.service.requests == 3)
        with ThreadPoolExecutor(30) as pool:
            refused = list(pool.map(lambda _: site.http.post(ROUTE, json={"prompt": "x"}), range(30)))
        assert {response.status_code for response in refused} == {429}
        assert {response.headers["retry-after"] for response in refused} == {"1"}
        site.gate.set()
        assert [answer_to(connection)[0] for connection in held] == [200] * 3
        assert complete(site, CORPUS[0]).choices[0].text == references[0]


@pytest.mark.parametrize("stream", [False, True])
def test_a_deadline_or_a_client_that_leaves_frees_its_slot(model, stream):
    with running(model.bundle, max_requests=1) as site:
        site.gate.clear()
        with pytest.raises(openai.APIError, match="passed its deadline"):
            list(complete(site, "Hello.", stream=stream, extra_body={"timeout": 0.05}))
        with begin(site, json.dumps({"prompt": CORPUS * 99, "stream": stream}).encode()):
            eventually(lambda: metrics(site)["blockdraft_open_inputs",] == 495)
        eventually(lambda: not site.service.requests)
        site.gate.set()
        complete(site, "Hello.")
        seen = metrics(site)
    assert [seen["blockdraft_requests_total", status] for status in ("504", "499", "200")] == [1, 1, 1]
    assert seen["blockdraft_batch_size_sum",] < 20


def test_a_body_that_never_comes_times_out(model):
    with running(model.bundle, timeout=0.2) as site:
        assert answer_to(begin(site, b"{", 99))[0] == 408


def test_connections_without_a_whole_header_are_closed_and_a_busy_one_is_not(site, monkeypatch):
    monkeypatch.setattr("blockdraft.serving.connections.IDLE_SECONDS", 0.1)
    site.gate.clear()
    busy = begin(site, b'{"prompt": "Hello."}')
    silent, partial, reused = (socket.create_connection(("127.0.0.1", site.port), 60) for _ in range(3))
    reused.sendall(b"GET /health HTTP/1.1\r\nHost: here\r\n\r\n")
    (response := HTTPResponse(reused)).begin()
    response.read()
    for connection in (partial, reused):
        connection.sendall(b"POST /v1/comp")
    for connection in (silent, partial, reused):
        with connection:
            assert connection.recv(1) == b""
    site.gate.set()
    assert answer_to(busy)[0] == 200


def test_sentences_count_towards_the_limits(model, monkeypatch):
    def post(sentences, prompts=1):
        return {"prompt": ["The end. " * sentences] * prompts, "split_sentences": True}

    with running(model.bundle, max_inputs=10, max_queued_inputs=15) as site:
        build, built = site.generator.prompter.build, []
        monkeypatch.setattr(site.generator.prompter, "build", lambda *given: built.append(1) or build(*given))
        refusal = site.http.post(ROUTE, json=post(2000, prompts=5))
        assert refusal.status_code == 400
        assert "each sentence" in refusal.text
        assert len(built) == 10
        site.gate.clear()
        held = begin(site, json.dumps(post(9)).encode())
        eventually(lambda: metrics(site)["blockdraft_open_inputs",] == 9)
        assert site.http.post(ROUTE, json=post(7)).status_code == 429
        site.gate.set()
        assert answer_to(held)[0] == 200


def test_tokenising_stops_when_the_client_leaves(model, monkeypatch):
    with running(model.bundle) as site:
        build, built = site.generator.prompter.build, []

        def until_it_has_left(*given):
            built.append(1)
            eventually(lambda: not site.service.requests)
            return build(*given)

        monkeypatch.setattr(site.generator.prompter, "build", until_it_has_left)
        with begin(site, json.dumps({"prompt": "The end. " * 1000, "split_sentences": True}).encode()):
            eventually(lambda: built)
        long_text_pool(os.getpid()).submit(int).result()
        assert len(built) == 1


def test_no_text_work_runs_on_the_event_loop(site, monkeypatch):
    threads = set()

    def spy(function):
        return lambda *given: threads.add(threading.current_thread()) or function(*given)

    for name in ("encode", "_join"):
        monkeypatch.setattr(site.generator.tokenizer, name, spy(getattr(site.generator.tokenizer, name)))
    for prompt in ("Hi.", "Hi." + " " * 9000):
        complete(site, prompt, extra_body={"truncate": True})
        list(complete(site, prompt, stream=True, stop="e", extra_body={"spans": True, "truncate": True}))
    assert len(threads) > 1
    assert site.thread not in threads


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_keeps_the_warnings(site, stream):
    prompt = "The {ferry} leaves."
    stop = complete(site, prompt).choices[0].text[:2]
    reply = complete(site, prompt, stop=stop, stream=stream, max_tokens=500, extra_body={"min_tokens": 500})
    choice = (list(reply)[-1] if stream else reply).choices[0]
    assert choice.text == ""
    assert "lacks '{' '}'" in choice.warnings[0]


def test_the_spans_of_a_long_stream_grow_linearly(model):
    tokenizer = model.generator.tokenizer
    choice = Choice(0, [], tokenizer, spans=lambda text: [Span(" ferry", True)] * (len(text) // 6))
    parts = [choice.take(Chunk(" ferry", tokenizer.encode("ferry"))) for _ in range(5000)]
    last = choice.take(Chunk("", [], Result(finish_reason="stop")))
    assert "".join(span["text"] for span in last["spans"]) == " ferry" * 5000
    assert sum(len(part.get("spans", ())) for part in parts[2000 // 6 :]) < 6 * len(last["spans"])


@pytest.mark.parametrize("stream", [False, True])
def test_spans_stay_on_their_words_across_text_that_passes_through(site, stream):
    def spans(prompt):
        fields = {"spans": True, "split_sentences": True, "drafter": "copy", "block_size": 3}
        reply = complete(site, prompt, stream=stream, extra_body=fields)
        return (list(reply)[-1] if stream else reply).choices[0].spans

    first, second = "The ferry leaves.", "Trains run late."
    joined = spans(f"{first}\n\n{second}")
    assert [span for span in joined if span["drafted"] is not None] == spans(first) + spans(second)
    assert "".join(span["text"] for span in joined if span["drafted"] is None) == "\n\n"
    assert spans("---") == [{"text": "---", "drafted": None}]


def test_readiness_follows_warm_up_and_draining(model, references):
    with running(model.bundle, held=True) as site:

        def statuses():
            return [site.http.get(route).status_code for route in ("/health", "/ready")]

        assert statuses() == [200, 503]
        site.gate.set()
        eventually(lambda: statuses() == [200, 200])
        site.gate.clear()
        held = begin(site, json.dumps({"prompt": CORPUS[0]}).encode())
        eventually(lambda: site.service.requests)
        site.server.handle_exit(signal.SIGTERM, None)
        assert statuses() == [200, 503]
        assert site.http.post(ROUTE, json={"prompt": "x"}).status_code == 503
        site.gate.set()
        assert json.loads(answer_to(held)[1])["choices"][0]["text"] == references[0]


def test_a_failed_engine_is_an_error_and_ends_readiness(model):
    def fail(*arguments):
        raise EngineError("It broke")

    with running(model.bundle) as site:
        site.generator.runtime.loop.verifier.score = fail
        with pytest.raises(openai.InternalServerError, match="It broke"):
            complete(site, "Hello.")
        assert [site.http.get(route).status_code for route in ("/health", "/ready")] == [503, 503]


@pytest.mark.parametrize("stream", [False, True])
def test_an_unexpected_exception_is_a_500_that_logs_no_text(model, monkeypatch, caplog, stream):
    def fail(self, chunk):
        raise KeyError("a user's secret")

    with running(model.bundle) as site:
        with monkeypatch.context() as patch:
            patch.setattr("blockdraft.serving.choice.Choice.take", fail)
            answer = site.http.post("/v1/completions", json={"prompt": "Hello.", "stream": stream})
        assert "failed with KeyError" in answer.text
        eventually(
            lambda: (
                'blockdraft_requests_total{model="bundle",status="500"} 1' in site.http.get("/metrics").text
            )
        )
        assert complete(site, "Hello.").choices
    assert "KeyError" in caplog.text
    assert "secret" not in caplog.text + answer.text


def test_a_request_that_fills_the_batch_does_not_hold_up_the_next(model):
    hog = {"prompt": ["Hi"] * 32, "min_tokens": 10**5, "max_tokens": 10**5}
    with running(model.bundle, max_tokens=10**5) as site, closing(begin(site, json.dumps(hog).encode())):
        sizes = []
        site.generator.runtime.loop.on_step = sizes.append
        eventually(lambda: 32 in sizes)
        assert complete(site, "Hello.").choices
        assert site.service.requests >= 1
        assert max(sizes) == 32


def test_a_key_from_the_environment_guards_the_api(model, monkeypatch):
    monkeypatch.setenv("BLOCKDRAFT_API_KEY", "sesame")
    with running(model.bundle) as site:
        for call in (site.client.models.list, lambda: complete(site, "Hello.")):
            with pytest.raises(openai.AuthenticationError):
                call()
        assert site.client.with_options(api_key="sesame").models.list().data
        assert site.http.get("/ready").status_code == 200


def test_a_busy_port_or_a_bad_limit_is_refused(cli, site, model):
    assert "Choose another --host or --port" in cli("serve", model.bundle, "--port", site.port).stderr
    assert "--max-requests is 0" in cli("serve", model.bundle, "--max-requests=0").stderr
    assert "no trained drafter" in cli("serve", model.bundle, "--port=0", "--drafter=model").stderr
