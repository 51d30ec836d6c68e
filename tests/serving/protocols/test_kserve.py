import gzip
import json
import subprocess
import venv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tritonclient import http as triton
from tritonclient.utils import InferenceServerException, deserialize_bytes_tensor, serialize_byte_tensor

from blockdraft.serving.errors import ApiError
from blockdraft.serving.protocols import tensors
from tests.servers import eventually, running
from tests.serving.protocols.conftest import KEY, MAX_BYTES
from tests.serving.protocols.reference import generated
from tests.tiny import CORPUS
from tests.wheels import PIP

HEADERS, ROUTE = {"Authorization": f"Bearer {KEY}"}, "/v2/models/bundle/infer"
TENSOR = {"name": "text_input", "datatype": "BYTES", "shape": [1], "data": ["Hello."]}


def connect(site):
    return triton.InferenceServerClient(f"127.0.0.1:{site.port}")


def infer(site, texts, *, binary=True, name="text_input", model="bundle", **settings):
    tensor = triton.InferInput(name, list(np.shape(texts)), "BYTES")
    tensor.set_data_from_numpy(np.array(texts, dtype=object), binary_data=binary)
    with connect(site) as client:
        return client.infer(model, [tensor], headers=dict(HEADERS), **settings)


def texts_of(result):
    output = result.as_numpy("text_output")
    return output.shape, [text.decode() if isinstance(text, bytes) else text for text in output.flat]


def test_probes_need_no_key_and_metadata_does(site):
    with connect(site) as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        asked = [("bundle", ""), ("bundle", "1"), ("bundle", "2"), ("other", "")]
        assert [client.is_model_ready(*each) for each in asked] == [True, True, False, False]
        with pytest.raises(InferenceServerException, match=r"\[401\] .*Bearer KEY"):
            client.get_model_metadata("bundle")
        assert "binary_tensor_data" in client.get_server_metadata(HEADERS)["extensions"]
        metadata = client.get_model_metadata("bundle", "1", HEADERS)
        assert metadata["outputs"] == [{"name": "text_output", "datatype": "BYTES", "shape": [-1]}]
        assert client.get_model_config("bundle", headers=HEADERS)["input"][0]["name"] == "text_input"
        with pytest.raises(InferenceServerException, match=r"\[404\] .*Use POST /v2/models/NAME/infer"):
            client.unload_model("bundle")


def test_health_has_the_protocols_bodies(site):
    assert site.http.get("/v2/health/live").json() == {"live": True}
    assert site.http.get("/v2/health/ready").json() == {"live": True, "ready": True}
    assert site.http.get("/v2/models/bundle/ready").json() == {"name": "bundle", "ready": True}


def test_a_content_type_is_accepted_wherever_it_stands(site):
    hint = {"parameters": {"content_type": "str"}}
    body = {
        "inputs": [TENSOR | {"parameters": {"content_type": "np"}}],
        "outputs": [{"name": "text_output"} | hint],
    }
    answer = site.http.post(ROUTE, json=body | hint).json()
    assert answer["outputs"][0]["data"] == generated(site, "Hello.")
    assert answer["id"]


KSERVE_SCRIPT = """
import asyncio, json, sys, numpy as np
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig

async def main(url, headers):
    client = InferenceRESTClient(RESTConfig(protocol="v2"))
    said = [await client.is_server_live(url), await client.is_server_ready(url)]
    said += [await client.is_model_ready(url, name) for name in ("bundle", "other")]
    for binary in (False, True):
        text = InferInput("text_input", [1], "BYTES", parameters={"content_type": "str"})
        text.set_data_from_numpy(np.array(["Hello."], object), binary_data=binary)
        settings = {"content_type": "pd", "binary_data_output": binary}
        request = InferRequest("bundle", [text], parameters=settings)
        answer = await client.infer(url, request, "bundle", headers)
        said += answer.outputs[0].data
    print(json.dumps(said))

asyncio.run(main(sys.argv[1], json.loads(sys.argv[2])))
"""


@pytest.mark.large
def test_kserves_own_client(site, tmp_path):
    """It gets an environment of its own, since its pins conflict with ours."""
    venv.create(tmp_path)
    python = tmp_path / "bin/python"
    subprocess.run([*PIP, "--python", python, "install", "--no-compile", "kserve==0.21.0"], check=True)
    said = subprocess.check_output([python, "-c", KSERVE_SCRIPT, site.url, json.dumps(HEADERS)])
    assert json.loads(said) == [True, True, True, False, *generated(site, "Hello.") * 2]


def test_a_name_with_a_slash_is_live_but_not_ready_until_warm(bundle):
    with running(bundle, held=True, names=["team/en de"]) as site, connect(site) as client:
        assert client.is_server_live()
        assert not client.is_server_ready()
        assert not client.is_model_ready("team/en de")
        site.gate.set()
        eventually(lambda: client.is_model_ready("team/en de", "1"))
        assert client.get_model_metadata("team/en de")["name"] == "team/en de"
        assert texts_of(infer(site, ["-"], model="team/en de", model_version="1")) == ((1,), ["-"])


@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize("binary_out", [None, True, False])
def test_the_output_has_the_inputs_shape_in_binary_or_json(site, binary_in, binary_out):
    texts = [CORPUS[1], "", CORPUS[2], "🙂"]
    outputs = None if binary_out is None else [triton.InferRequestedOutput("text_output", binary_out)]
    result = infer(site, [texts[:2], texts[2:]], binary=binary_in, outputs=outputs, request_id="ä\r\n7")
    assert texts_of(result) == ((2, 2), generated(site, texts))
    assert result.get_response()["id"] == "ä\r\n7"
    assert ("data" in result.get_output("text_output")) == (binary_out is False)


def test_parameters_are_our_fields_and_hypotheses_add_an_axis(site):
    fields = {"num_beams": 3, "max_tokens": 4, "n": 2}
    result = infer(site, CORPUS[:3], parameters=fields, priority=1, timeout=60_000_000, model_version="1")
    assert texts_of(result) == (
        (3, 2),
        generated(site, CORPUS[:3], num_beams=3, max_new_tokens=4, num_hypotheses=2),
    )
    cut = infer(site, ["-", "word " * 600], parameters={"truncate": True}).get_response()
    assert cut["parameters"]["warnings"].startswith("Output 1: The source was truncated")
    nested = site.http.post(ROUTE, json={"inputs": [TENSOR | {"shape": [2, 1], "data": [["-"], ["+"]]}]})
    assert nested.json()["outputs"][0]["data"] == ["-", "+"]


def test_a_compressed_body_is_held_to_the_limit_once_unpacked(site):
    for algorithm in ("gzip", "deflate"):
        result = infer(site, CORPUS[:1], request_compression_algorithm=algorithm)
        assert texts_of(result) == ((1,), generated(site, CORPUS[0]))
    large = gzip.compress(b" " * (MAX_BYTES + 1))
    for body, status in ((large, 413), (large[:20], 400), (b"{}", 400)):
        assert site.http.post(ROUTE, content=body, headers={"Content-Encoding": "gzip"}).status_code == status


@pytest.mark.parametrize(
    ("settings", "refusal"),
    [
        ({"model": "other"}, "404.*'bundle' alone"),
        ({"model_version": "2"}, "404.*version 1 alone"),
        ({"name": "INPUT0"}, "400.*'INPUT0'.*Send `text_input`"),
        ({"outputs": [triton.InferRequestedOutput("logits")]}, "400.*no output 'logits'"),
        ({"outputs": [triton.InferRequestedOutput("text_output", class_count=2)]}, "400.*classification`"),
        ({"parameters": {"stream": True}}, "400.*`stream`"),
        ({"parameters": {"beam_width": 2}}, "400.*`beam_width`"),
        ({"texts": [b"fine", b"\xff"]}, "400.*Element 1 of `text_input` is not UTF-8"),
        ({"texts": []}, "400.*empty shape"),
        ({"timeout": 1}, "504.*deadline of 1e-06 s"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(site, settings, refusal):
    with pytest.raises(InferenceServerException, match=refusal):
        infer(site, **{"texts": ["Hello."]} | settings)


@pytest.mark.parametrize(
    ("changes", "length", "cause"),
    [
        ({"datatype": "INT32"}, None, "`datatype`"),
        ({"shape": [2]}, None, "does not fit its shape"),
        ({"data": [1]}, None, "does not fit its shape"),
        ({"shape": [2**62, 2**62]}, None, "more than 10 inputs"),
        ({"data": None}, None, "needs `data`"),
        ({"data": None, "parameters": {"binary_data_size": 9}}, None, "0 bytes follow"),
        ({}, "9999", "not a length"),
        ({}, "-1", "not a length"),
    ],
)
def test_a_tensor_that_contradicts_itself_is_refused(site, changes, length, cause):
    headers = {"Inference-Header-Content-Length": length} if length else {}
    response = site.http.post(ROUTE, json={"inputs": [TENSOR | changes]}, headers=headers)
    assert response.status_code == 400
    assert cause in response.json()["error"]


@given(st.lists(st.text(max_size=6), min_size=1, max_size=5), st.data())
def test_binary_tensors_agree_with_tritons_and_damage_is_refused(texts, data):
    binary, shape = serialize_byte_tensor(np.array(texts, dtype=object)).item(), [len(texts)]
    assert tensors.from_binary(binary, shape) == texts
    assert [text.decode() for text in deserialize_bytes_tensor(tensors.to_binary(texts))] == texts
    for damaged in (
        binary[: data.draw(st.integers(0, len(binary) - 1))],
        binary + data.draw(st.binary(min_size=1)),
    ):
        with pytest.raises(ApiError, match="`text_input`"):
            tensors.from_binary(damaged, shape)
