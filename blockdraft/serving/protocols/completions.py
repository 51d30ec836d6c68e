"""OpenAI's completions API, whose request and choices are our own."""

import time
from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar

from fastapi import FastAPI
from starlette import requests
from starlette.responses import JSONResponse, Response

from blockdraft.serving.errors import ApiError
from blockdraft.serving.fields import json_fields
from blockdraft.serving.models import Model
from blockdraft.serving.protocol import CompletionRequest, to_request
from blockdraft.serving.protocols.adapter import Part, TextAdapter, Usage
from blockdraft.serving.service import Service
from blockdraft.serving.text_exchange import TextExchange


def add_routes(app: FastAPI, service: Service) -> None:
    TextExchange.add_route(app, "/v1/completions", service, CompletionsAdapter)

    @app.get("/v1/models")
    async def models(http: requests.Request) -> dict[str, Any]:
        service.authorise(http.headers.get("authorization"))
        return {"object": "list", "data": list(map(_card, service.models))}

    @app.get("/v1/models/{name:path}")
    async def model(http: requests.Request, name: str) -> dict[str, Any]:
        service.authorise(http.headers.get("authorization"))
        return _card(service.models.named(name, None))


def _card(model: Model) -> dict[str, Any]:
    manifest = model.generator.bundle.manifest
    codes = list(manifest.text.languages.tokens) if manifest.text.languages else []
    return {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "blockdraft",
        "languages": sorted((manifest.speech.languages or ["en"]) if manifest.speech else codes),
    }


class CompletionsAdapter(TextAdapter):
    protocol = "completions"
    id_prefix: ClassVar[str] = "cmpl"
    whole_object: ClassVar[str] = "text_completion"
    streamed_object: ClassVar[str] = "text_completion"

    def parse(self, http: requests.Request, body: bytes) -> CompletionRequest:
        return self.with_model(to_request(json_fields(body)))

    def response(self, choices: list[Part], usage: Usage) -> Response:
        return JSONResponse(self.head | {"choices": choices, "usage": usage})

    def events(self, part: Part) -> Iterator[dict[str, Any]]:
        yield self.head | {"choices": [part]}

    def usage_event(self, usage: Usage) -> dict[str, Any]:
        return self.head | {"choices": [], "usage": usage}

    @staticmethod
    def error_response(error: ApiError) -> JSONResponse:
        return JSONResponse(error.body(), error.status, error.headers())

    @cached_property
    def head(self) -> dict[str, Any]:
        return {
            "id": f"{self.id_prefix}-{self.id}",
            "object": self.streamed_object if self.request.stream else self.whole_object,
            "created": int(time.time()),
            "model": self.model.name,
        }
