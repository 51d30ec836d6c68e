"""An adapter holds what differs between protocols. Limits, the key and metrics belong to the exchange."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from starlette import requests
from starlette.responses import JSONResponse, Response

from blockdraft.serving.errors import ApiError
from blockdraft.serving.models import Model, Models
from blockdraft.serving.protocol import CompletionRequest
from blockdraft.serving.service import Service
from blockdraft.text.documents import Reader

Part = dict[str, Any]  # This is a choice or a piece of one, as `Choice` makes it.
Usage = dict[str, int]

LANGUAGE_FIELDS = ("source_lang", "target_lang")


class Adapter:
    """An adapter reads and answers one request. Its methods may be called outside the event loop."""

    protocol: ClassVar[str]  # The request log calls it so.
    scheme: ClassVar[str] = "Bearer"  # The Authorization header starts with this.
    renamed: Mapping[str, str] = {}  # These are the protocol's own names for fields of `CompletionRequest`.

    request: CompletionRequest
    model: Model  # `parse` chooses this.

    def __init__(self, service: Service, models: Models, request_id: str) -> None:
        self.service, self.models, self.id = service, models, request_id
        self.warnings: list[str] = []  # These concern the whole request, so each choice repeats them.

    @staticmethod
    def error_response(error: ApiError) -> JSONResponse:
        return JSONResponse({"error": str(error)}, error.status, error.headers())


class TextAdapter(Adapter, ABC):
    reader: Reader | None = None  # A protocol sets this if it has its own rules for cutting prompts.

    @abstractmethod
    def parse(self, http: requests.Request, body: bytes) -> CompletionRequest: ...

    def with_model(self, request: CompletionRequest) -> CompletionRequest:
        """Choose the model by the request's own fields."""
        asked = request.model, request.source_lang, request.target_lang
        self.model, request.source_lang = self.models.choose(*asked, request.prompts, LANGUAGE_FIELDS)
        return request

    @abstractmethod
    def response(self, choices: list[Part], usage: Usage) -> Response:
        """Return the whole answer. Each prompt has the same number of choices, next to each other."""

    def events(self, part: Part) -> Iterator[dict[str, Any]]:
        """Yield a part's events. A protocol that cannot stream refuses `stream`, and is never asked."""
        raise NotImplementedError

    def usage_event(self, usage: Usage) -> dict[str, Any]:
        raise NotImplementedError


def remarks(choice: Part) -> dict[str, Any]:
    """Return the fields that no protocol defines, which its clients pass on or ignore."""
    return {name: choice[name] for name in ("score", "spans", "warnings") if name in choice}
