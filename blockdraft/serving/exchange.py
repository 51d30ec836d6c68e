"""A request in any protocol, as a bare ASGI endpoint: one task owns it from first byte to last."""

import asyncio
import math
import time
import traceback
import uuid
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Generic, TypeVar

from fastapi import FastAPI
from starlette import requests
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from blockdraft.errors import BlockdraftError, OptionError
from blockdraft.options import Options
from blockdraft.serving.errors import ApiError
from blockdraft.serving.limits import require_inputs
from blockdraft.serving.protocol import MAX_ASKED_TOKENS, CompletionRequest, as_field, to_api_error
from blockdraft.serving.protocols.adapter import Adapter
from blockdraft.serving.request_log import Entry
from blockdraft.serving.service import Service
from blockdraft.text.notices import refusal

AnyAdapter = TypeVar("AnyAdapter", bound=Adapter)

_PIECE_BYTES = 1 << 16
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


@dataclass
class _Endpoint:
    """Starlette would take a function for a handler that returns its response."""

    run: Callable[[Scope, Receive, Send], Awaitable[None]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.run(scope, receive, send)


class Exchange(ABC, Generic[AnyAdapter]):
    """It holds what text and speech share: the key, the slots, the deadline, the metrics and the sending."""

    def __init__(
        self, service: Service, protocol: type[AnyAdapter], scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._service, self._protocol = service, protocol
        self._scope, self._receive, self._send = scope, receive, send
        self._arrived, self._left = time.perf_counter(), False
        self._has_begun = self._is_streaming = False
        now, only = datetime.now(UTC).isoformat(timespec="milliseconds"), service.models.only
        self._entry = Entry(
            time=now, id=uuid.uuid4().hex, protocol=protocol.protocol, model=only.name if only else None
        )
        self._inputs_field = protocol.renamed.get("prompt", "prompt")
        self._require_inputs = partial(require_inputs, settings=service.settings, field=self._inputs_field)
        self._held = ExitStack()  # What is put here is given up with the request's slot.

    @classmethod
    def add_route(cls, app: FastAPI, path: str, service: Service, protocol: type[AnyAdapter]) -> None:
        endpoint = _Endpoint(lambda *connection: cls(service, protocol, *connection).run())
        app.router.routes.append(Route(path, endpoint, methods=["POST"], name=protocol.protocol))

    async def run(self) -> None:
        """Answer the request. It is counted before its client can read the outcome and then the metrics."""
        service, entry, failure = self._service, self._entry, None
        try:
            await self._answer()
            entry.status = 200
        except (requests.ClientDisconnect, OSError):
            pass
        except Exception as error:
            failure = self._protocol.error_response(
                error if isinstance(error, ApiError) else self._fault(error)
            )
            entry.status = failure.status_code
        finally:
            entry.seconds = round(time.perf_counter() - self._arrived, 4)
            service.metrics.count(entry)
            if service.log:
                service.log.write(entry)
        if failure is not None:
            with suppress(OSError, TimeoutError):
                await asyncio.wait_for(self._refuse(failure), 1)  # The client may have stopped reading.

    @abstractmethod
    async def _read(self, http: requests.Request, adapter: AnyAdapter) -> CompletionRequest: ...

    @abstractmethod
    async def _complete(self, adapter: AnyAdapter) -> None: ...

    async def _answer(self) -> None:
        service = self._service
        http = requests.Request(self._scope, self._receive)
        service.authorise(http.headers.get("authorization"), self._protocol.scheme)
        with service.request_slot() as models, self._held:
            adapter = self._protocol(service, models, self._entry.id)
            try:
                adapter.request = await self._read(http, adapter)
            except OptionError as error:  # An adapter has worded it in its protocol's names.
                raise ApiError(400, error.reason, error.field) from error
            self._check(adapter)
            try:
                with service.input_slots(len(adapter.request.prompts)):
                    async with asyncio.timeout(None) as self._deadline:
                        self._allow(service.settings.timeout, adapter)
                        watcher = asyncio.create_task(self._watch())
                        try:
                            await self._complete(adapter)
                        finally:
                            watcher.cancel()
            except OptionError as error:
                raise to_api_error(error, adapter.renamed) from error
            except TimeoutError as error:
                if self._left:
                    raise requests.ClientDisconnect from None
                raise ApiError(
                    504, f"The request passed its deadline of {self._seconds:g} s. Send less at once."
                ) from error

    def _allow(self, seconds: float, adapter: Adapter) -> None:
        """Put the deadline so long after the request's arrival, unless the request asks for less."""
        self._seconds = min(adapter.request.timeout or math.inf, seconds)
        if not self._left:
            remaining = self._seconds - (time.perf_counter() - self._arrived)
            self._deadline.reschedule(asyncio.get_running_loop().time() + remaining)

    async def _refuse(self, response: Response) -> None:
        if self._is_streaming:
            await self._event(bytes(response.body), last=True)
        elif not self._has_begun:
            await self._respond(response)

    def _check(self, adapter: Adapter) -> None:
        model, request = adapter.model, adapter.request
        self._entry.model, self._entry.inputs = model.name, len(request.prompts)
        if model.has_failed:
            raise ApiError(503, f"The model {model.name} has failed. Reload it, or try another server.")
        self._require_inputs(len(request.prompts))
        limits = {"max_tokens": max(model.max_tokens, MAX_ASKED_TOKENS), "min_tokens": model.max_tokens}
        for name, most in limits.items():
            if (getattr(request, name) or 0) > most:
                field = adapter.renamed.get(name, name)
                raise ApiError(400, f"`{field}` asks for over {most:,} tokens, the limit. Lower it.", field)
        adapter.warnings += request.unused(model.options)

    def _require_no_warning(self, adapter: Adapter, options: Options) -> None:
        if options.strict and adapter.warnings:
            raise ApiError(422, refusal(adapter.warnings[0]).worded(as_field))

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._left = True
        if not self._deadline.expired():
            self._deadline.reschedule(0)

    def _note_warnings(self, kinds: Iterable[str]) -> None:
        for kind in kinds:
            self._entry.warnings[kind] = self._entry.warnings.get(kind, 0) + 1

    async def _begin_stream(self) -> None:
        if not self._is_streaming:
            await self._begin(200, _STREAM_HEADERS)
            self._is_streaming = True

    async def _begin(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self._has_begun, own = True, (b"x-request-id", self._entry.id.encode())
        await self._send({"type": "http.response.start", "status": status, "headers": [*headers, own]})

    async def _respond(self, response: Response) -> None:
        """Send it in pieces, so that a slow reader holds its slot and is bound by its deadline."""
        await self._begin(response.status_code, response.raw_headers)
        for start in range(0, len(response.body), _PIECE_BYTES):
            end = start + _PIECE_BYTES
            await self._write(bytes(response.body[start:end]), last=end >= len(response.body))

    async def _event(self, data: bytes, *, last: bool = False) -> None:
        await self._write(b"data: %b\n\n" % data, last=last)

    async def _write(self, data: bytes, *, last: bool) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    def _fault(self, error: Exception) -> ApiError:
        """An unexpected message may quote a user's text, so only its type and place are logged."""
        if isinstance(error, BlockdraftError):
            return ApiError(500, str(error))
        kind, place = type(error).__name__, traceback.extract_tb(error.__traceback__)[-1]
        self._service.metrics.log_rarely(
            f"Requests that failed with {kind} at {place.filename}:{place.lineno}"
        )
        return ApiError(500, f"The server failed with {kind}. Report this, with its log.")
