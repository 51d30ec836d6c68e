"""What differs between protocols. Limits, the key, deadlines and metrics are the exchange's."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from starlette import requests
from starlette.responses import JSONResponse, Response

from blockdraft.serving.errors import ApiError
from blockdraft.serving.protocol import CompletionRequest
from blockdraft.serving.service import Service
from blockdraft.text.documents import Reader

Part = dict[str, Any]  # a choice or a piece of one, as `Choice` makes it
Usage = dict[str, int]


class Adapter(ABC):
    """One request in one protocol. Its methods may be called outside the event loop."""

    scheme: ClassVar[str] = "Bearer"  # of the Authorization header
    renamed: Mapping[str, str] = {}  # the protocol's own names for fields of `CompletionRequest`

    def __init__(self, service: Service, http: requests.Request, body: bytes) -> None:
        self.service = service
        self.warnings: list[str] = []  # about the request, which each choice repeats
        self.reader: Reader | None = None  # cuts each prompt, if the protocol has rules of its own for that
        self.request = self.parse(http, body)

    @abstractmethod
    def parse(self, http: requests.Request, body: bytes) -> CompletionRequest: ...

    @abstractmethod
    def response(self, choices: list[Part], usage: Usage) -> Response:
        """Each prompt has the same number of choices, in a run."""

    def events(self, part: Part) -> Iterator[dict[str, Any]]:
        """Only a protocol that streams lets `request.stream` through."""
        raise NotImplementedError

    def usage_event(self, usage: Usage) -> dict[str, Any]:
        raise NotImplementedError

    def input_index(self, prompt: int) -> int:
        """Of the client's input that this prompt came from."""
        return prompt

    @staticmethod
    def error_response(error: ApiError) -> JSONResponse:
        return JSONResponse({"error": str(error)}, error.status, error.headers())


def remarks(choice: Part) -> dict[str, Any]:
    """The fields that no protocol defines, which its clients pass on or ignore."""
    return {name: choice[name] for name in ("score", "spans", "warnings") if name in choice}
