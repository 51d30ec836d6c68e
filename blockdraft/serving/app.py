"""The routes."""

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from blockdraft.serving.errors import CLIENT_LEFT, ApiError
from blockdraft.serving.guard import Guard
from blockdraft.serving.metrics import Totals
from blockdraft.serving.page import add_page
from blockdraft.serving.protocols import audio, chat, completions, deepl, huggingface, kserve
from blockdraft.serving.protocols.adapter import Adapter
from blockdraft.serving.service import Service
from blockdraft.serving.speech_exchange import SpeechExchange

# Whose form an error takes, by how its path starts, and where a client that is lost should go.
_PROTOCOLS: list[tuple[tuple[str, ...], type[Adapter], str]] = [
    (deepl.PATHS, deepl.DeepLAdapter, "POST /v2/translate"),
    (("/v2",), kserve.KServeAdapter, "POST /v2/models/NAME/infer"),
    (("/models/", "/pipeline/", "/info"), huggingface.HuggingFaceAdapter, "POST /"),
    (("/v1/audio",), audio.TranscriptionAdapter, "POST /v1/audio/transcriptions or /v1/audio/translations"),
    (("",), completions.CompletionsAdapter, "POST /v1/completions or /v1/chat/completions"),
]


def create_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None)  # its documentation pages would load outside assets
    for protocol in (completions, chat, deepl, huggingface, kserve):
        protocol.add_routes(app, service)
    SpeechExchange.add_route(app, "/v1/audio/transcriptions", service, audio.TranscriptionAdapter)
    SpeechExchange.add_route(app, "/v1/audio/translations", service, audio.TranslationAdapter)
    add_page(app, service)
    if origins := service.settings.origins:
        exposed = ["Retry-After", "X-Request-Id", "Inference-Header-Content-Length"]
        app.add_middleware(CORSMiddleware, [*origins], ["GET", "POST"], ["*"], expose_headers=exposed)
    app.add_middleware(Guard, service.settings, _refusal)  # The last to be added runs first.

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return _refusal(request, error)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        protocol, route = _protocol_of(request)
        return protocol.error_response(ApiError(error.status_code, f"{error.detail}. Use {route}."))

    @app.exception_handler(ClientDisconnect)
    async def left(request: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=CLIENT_LEFT)

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": service.state}, 503 if service.state == "failed" else 200)

    @app.get("/ready")
    async def ready() -> Response:
        return JSONResponse({"status": service.state}, 200 if service.state == "ready" else 503)

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        registry, has_key = service.metrics.registry, service.has_key(request.headers.get("authorization"))
        text = generate_latest(registry if has_key else Totals(registry))
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    return app


def _refusal(request: Request, error: ApiError) -> Response:
    return _protocol_of(request)[0].error_response(error)


def _protocol_of(request: Request) -> tuple[type[Adapter], str]:
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    return next((protocol, route) for starts, protocol, route in _PROTOCOLS if path.startswith(starts))
