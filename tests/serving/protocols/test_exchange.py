"""What holds in every protocol: the key, limits, deadlines, cancellation, metrics and the form of errors."""

import copy
import json
import socket
from collections.abc import Callable
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.servers import eventually, running
from tests.serving.protocols.conftest import KEY, MAX_BYTES, MAX_INPUTS, RAW
from tests.serving.test_serving import metrics


class Protocol(NamedTuple):
    path: str
    body: Callable  # from a text and our own fields
    message: Callable  # of an error's JSON
    fields: str  # some that it knows
    scheme: str = "Bearer"

    @property
    def headers(self):
        return {"Authorization": f"{self.scheme} {KEY}"}


def tensor(text):
    return {"name": "text_input", "datatype": "BYTES", "shape": [1], "data": [text]}


PROTOCOLS = {
    "completions": Protocol(
        "/v1/completions",
        lambda text, **fields: {"prompt": text, **fields},
        lambda error: error["error"]["message"],
        "stop n logprobs task",
    ),
    "chat": Protocol(
        "/v1/chat/completions",
        lambda text, **fields: {"messages": [{"role": "user", "content": text}], **fields},
        lambda error: error["error"]["message"],
        "logprobs top_logprobs max_completion_tokens tools stream_options",
    ),
    "deepl": Protocol(
        "/v2/translate",
        lambda text, **fields: {"text": [text], "target_lang": "DE", **fields},
        lambda error: error["message"],
        "source_lang split_sentences tag_handling ignore_tags formality best_of",
        "DeepL-Auth-Key",
    ),
    "huggingface": Protocol(
        "/",
        lambda text, **fields: {"inputs": [text], "parameters": fields},
        lambda error: error["error"],
        "generate_parameters src_lang tgt_lang truncation do_sample temperature max_length",
    ),
    "kserve": Protocol(
        "/v2/models/bundle/infer",
        lambda text, **fields: {
            "inputs": [tensor(text)],
            "outputs": [{"name": "text_output"}],
            "parameters": fields,
        },
        lambda error: error["error"],
        "timeout binary_data_output sequence_id n",
    ),
}
SCALARS = (
    st.none() | st.booleans() | st.integers(-2, 3) | st.sampled_from([0.5, 10**30]) | st.text(max_size=4)
)
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(st.text(max_size=2), SCALARS, max_size=1)

pytestmark = pytest.mark.parametrize("protocol", PROTOCOLS.values(), ids=PROTOCOLS)


@pytest.fixture(scope="module")
def single(bundle):
    with running(bundle, options=RAW, max_requests=1) as site:
        yield site


def refusal(site, protocol, text="Hello.", **fields):
    response = site.http.post(protocol.path, json=protocol.body(text, **fields), headers=protocol.headers)
    return response.status_code, protocol.message(response.json())


def test_the_key_and_the_limits_hold(site, protocol):
    response = site.http.post(
        protocol.path, json=protocol.body("Hello."), headers={"Authorization": "Bearer x"}
    )
    assert response.status_code == (401 if protocol.scheme == "Bearer" else 403)
    assert f"{protocol.scheme} KEY" in protocol.message(response.json())
    assert refusal(site, protocol, " " * MAX_BYTES)[0] == 413
    status, message = refusal(site, protocol, num_beams=MAX_INPUTS + 1)
    assert status == 400
    assert f"more than {MAX_INPUTS} inputs" in message


def test_a_deadline_or_a_client_that_leaves_frees_the_slot_and_is_counted(single, protocol):
    body, before = json.dumps(protocol.body("Hello.")).encode(), metrics(single)
    single.gate.clear()
    assert refusal(single, protocol, timeout=1 if "infer" in protocol.path else 0.01)[0] == 504
    with socket.create_connection(("127.0.0.1", single.port)) as connection:
        head = f"POST {protocol.path} HTTP/1.1\r\nHost: here\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall(head.encode() + body)
        eventually(lambda: metrics(single)["blockdraft_open_inputs",] == 1)
        status, message = refusal(single, protocol)
        assert status == 429
        assert message == "The server has 1 requests open, its limit. Try again shortly."
    eventually(lambda: not single.service.requests)
    single.gate.set()
    assert single.http.post(protocol.path, content=body).status_code == 200
    counted = [("blockdraft_requests_total", status) for status in ("504", "429", "499", "200")]
    counted.append(("blockdraft_first_token_seconds_count",))
    after = metrics(single)
    assert [after[name] - before.get(name, 0) for name in counted] == [1] * 5


def places(value):
    """Yield each container in a JSON value, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@given(data=st.data())
def test_a_malformed_body_is_answered_or_refused_in_the_protocols_form(site, protocol, data):
    fields = data.draw(st.dictionaries(st.sampled_from(protocol.fields.split()), VALUES, max_size=2))
    body = copy.deepcopy(protocol.body("Hi.", max_tokens=1, **fields))
    if not fields:
        container, key = data.draw(st.sampled_from(list(places(body))))
        container[key] = data.draw(VALUES)
    response = site.http.post(protocol.path, json=body, headers=protocol.headers)
    assert response.status_code in (200, 400, 504)
    assert response.status_code == 200 or protocol.message(response.json()).endswith(".")
