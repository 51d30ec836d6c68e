"""KServe's v2 inference protocol over HTTP, with Triton's binary tensors."""

import math
from collections.abc import Mapping
from importlib.metadata import version
from itertools import product
from typing import Annotated, Any, Literal

import msgspec
from fastapi import FastAPI
from msgspec import Meta, Struct, field
from starlette import requests
from starlette.responses import JSONResponse, Response

from blockdraft.serving.errors import ApiError
from blockdraft.serving.fields import converted, json_fields, separated
from blockdraft.serving.limits import require_inputs
from blockdraft.serving.models import Kind, Model, Models
from blockdraft.serving.protocol import CompletionRequest, plain_request
from blockdraft.serving.protocols import tensors
from blockdraft.serving.protocols.adapter import Part, TextAdapter, Usage
from blockdraft.serving.service import Service
from blockdraft.serving.text_exchange import TextExchange

_INPUT, _OUTPUT, _VERSION = "text_input", "text_output", "1"
_EXTENSIONS = ("binary_tensor_data", "model_configuration", "parameters")
_JSON_LENGTH = "Inference-Header-Content-Length"

_Size = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class _TensorParameters(Struct):
    """Any further parameter, such as `content_type`, only tells a client how to read the tensor."""

    binary_data_size: _Size | None = None  # Only an input has this.
    binary_data: bool | None = None  # Only an output has this.
    classification: Literal[0] = 0


class _Input(Struct, forbid_unknown_fields=True):
    name: str
    shape: Annotated[list[_Size], Meta(max_length=8)]
    datatype: str
    data: list[Any] | None = None
    parameters: _TensorParameters = field(default_factory=_TensorParameters)


class _Output(Struct, forbid_unknown_fields=True):
    name: str
    parameters: _TensorParameters = field(default_factory=_TensorParameters)


class _Body(Struct, forbid_unknown_fields=True):
    inputs: list[_Input]
    outputs: list[_Output] | None = None
    id: str | None = None
    parameters: dict[str, Any] | None = None
    model_name: str | None = None  # This and the next are ignored, since the path names the model.
    model_version: str | None = None


class _Parameters(Struct):
    """These are Triton's own parameters. Any other is a field of ours."""

    binary_data_output: bool = False
    timeout: _Size = 0  # Triton counts in microseconds.
    # These change nothing for a model without state.
    content_type: str = ""
    headers: Any = None
    priority: int = 0
    sequence_id: int | str = 0
    sequence_start: bool = False
    sequence_end: bool = False


def add_routes(app: FastAPI, service: Service) -> None:
    @app.get("/v2")
    async def server_metadata(http: requests.Request) -> dict[str, Any]:
        service.authorise(http.headers.get("authorization"))
        return {"name": "blockdraft", "version": version("blockdraft"), "extensions": _EXTENSIONS}

    @app.get("/v2/health/live")
    async def live() -> Response:
        is_live = service.state != "failed"
        return _health(is_live, live=is_live)

    @app.get("/v2/health/ready")
    async def ready() -> Response:
        # The specification names the field `live`, and KServe's client reads `ready`.
        return _health(is_ready := service.state == "ready", live=service.state != "failed", ready=is_ready)

    async def model_ready(http: requests.Request) -> Response:
        """A probe that knows the name needs no key. Any other does, since a refusal lists the names."""
        try:
            model = _model(service.models, http, None)
        except ApiError:
            service.authorise(http.headers.get("authorization"))
            raise
        is_ready = service.state_of(model) == "ready"
        return _health(is_ready, name=http.path_params["name"], ready=is_ready)

    async def metadata(http: requests.Request) -> dict[str, Any]:
        service.authorise(http.headers.get("authorization"))
        name = _model(service.models, http).name
        text = {"datatype": "BYTES", "shape": [-1]}
        model = {"name": name, "versions": [_VERSION], "platform": "blockdraft"}
        return model | {"inputs": [{"name": _INPUT, **text}], "outputs": [{"name": _OUTPUT, **text}]}

    async def config(http: requests.Request) -> dict[str, Any]:
        service.authorise(http.headers.get("authorization"))
        name = _model(service.models, http).name
        text = {"data_type": "TYPE_STRING", "dims": [-1]}
        model = {"name": name, "platform": "blockdraft", "backend": "blockdraft", "max_batch_size": 0}
        return model | {"input": [{"name": _INPUT, **text}], "output": [{"name": _OUTPUT, **text}]}

    # A name that may hold slashes matches every longer path too, so those come first.
    paths = "/v2/models/{name:path}/versions/{version}", "/v2/models/{name:path}"
    for path in paths:
        TextExchange.add_route(app, f"{path}/infer", service, KServeAdapter)
    for (ending, route), path in product(
        (("/ready", model_ready), ("/config", config), ("", metadata)), paths
    ):
        app.add_api_route(path + ending, route)


class KServeAdapter(TextAdapter):
    protocol = "kserve"
    renamed: Mapping[str, str] = {"prompt": _INPUT}

    def parse(self, http: requests.Request, body: bytes) -> CompletionRequest:
        self.model = _model(self.models, http)
        end = _json_length(http, body)
        message = converted(json_fields(body[:end]), _Body)
        if [tensor.name for tensor in message.inputs] != [_INPUT]:
            names = ", ".join(repr(tensor.name[:40]) for tensor in message.inputs[:8])
            remedy = f"Send `{_INPUT}` alone, and settings as the request's `parameters`"
            raise ApiError(400, f"The `inputs` are [{names}]. {remedy}.")
        own, fields = separated(message.parameters or {}, _Parameters)
        self._id, self._shape, self._is_binary = message.id, message.inputs[0].shape, own.binary_data_output
        for output in message.outputs or ():
            if output.name != _OUTPUT:
                raise ApiError(400, f"The model has no output {output.name[:40]!r}. Ask for `{_OUTPUT}`.")
            if output.parameters.binary_data is not None:
                self._is_binary = output.parameters.binary_data
        texts = self._texts(message.inputs[0], body[end:])
        return plain_request(texts, fields | {"timeout": own.timeout / 1e6 or None})

    def response(self, choices: list[Part], usage: Usage) -> Response:
        texts = [choice["text"] for choice in choices]
        each = len(texts) // len(self.request.prompts)
        output: dict[str, Any] = {
            "name": _OUTPUT,
            "datatype": "BYTES",
            "shape": self._shape + [each] * (each > 1),
        }
        message: dict[str, Any] = {
            "model_name": self.model.name,
            "model_version": _VERSION,
            "id": self.id if self._id is None else self._id,
            "outputs": [output],
        }
        warnings = [
            f"Output {choice['index']}: {text}" for choice in choices for text in choice.get("warnings", ())
        ]
        if warnings:
            message["parameters"] = {"warnings": "\n".join(warnings)}  # A parameter cannot be a list.
        if not self._is_binary:
            output["data"] = texts
            return JSONResponse(message)
        output["parameters"] = {"binary_data_size": len(data := tensors.to_binary(texts))}
        head = msgspec.json.encode(message)
        return Response(
            head + data, headers={_JSON_LENGTH: str(len(head))}, media_type="application/octet-stream"
        )

    def _texts(self, tensor: _Input, binary: bytes) -> list[str]:
        if tensor.datatype != "BYTES":
            raise ApiError(
                400, f"The `datatype` of `{_INPUT}` is {tensor.datatype[:40]!r}. Send text, as BYTES."
            )
        if not (count := math.prod(tensor.shape)):
            raise ApiError(400, f"`{_INPUT}` has the empty shape {tensor.shape}. Send at least one text.")
        require_inputs(count, self.service.settings, _INPUT)
        size = tensor.parameters.binary_data_size
        if (size is None) == (tensor.data is None):
            raise ApiError(400, f"`{_INPUT}` needs `data` or else `binary_data_size`. Give one of them.")
        if (size or 0) != len(binary):
            cause = f"`binary_data_size` is {size or 0}, and {len(binary)} bytes follow the JSON"
            raise ApiError(400, f"{cause}. Correct it, or the header {_JSON_LENGTH}.")
        if tensor.data is None:
            return tensors.from_binary(binary, tensor.shape)
        return tensors.from_json(tensor.data, tensor.shape)


def _health(is_well: bool, **fields: object) -> Response:
    """The protocol says false with a status of 4xx."""
    return JSONResponse(fields, 200 if is_well else 400)


def _model(models: Models, http: requests.Request, kind: Kind | None = "text") -> Model:
    model = models.named(http.path_params["name"], kind)
    if http.path_params.get("version", _VERSION) != _VERSION:
        raise ApiError(404, f"This model has version {_VERSION} alone. Ask for that, or for none.")
    return model


def _json_length(http: requests.Request, body: bytes) -> int:
    declared = http.headers.get(_JSON_LENGTH, str(len(body)))
    if not (declared.isdecimal() and len(declared) < 20 and int(declared) <= len(body)):
        raise ApiError(400, f"{_JSON_LENGTH} is not a length within the body. Give that of its JSON.")
    return int(declared)
