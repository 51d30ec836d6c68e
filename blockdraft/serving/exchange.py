"""A request in any protocol, as a bare ASGI endpoint: one task owns it from first byte to last."""

import asyncio
import logging
import time
import traceback
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from itertools import count

import msgspec
from fastapi import FastAPI
from starlette import requests
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from blockdraft.errors import BlockdraftError, OptionError
from blockdraft.options import Options
from blockdraft.results import Chunk
from blockdraft.serving.body import read_body, require_inputs
from blockdraft.serving.choice import Choice
from blockdraft.serving.errors import ApiError
from blockdraft.serving.protocol import as_field, to_api_error
from blockdraft.serving.protocols.adapter import Adapter, Part, Usage
from blockdraft.serving.service import Service
from blockdraft.submission import Submission
from blockdraft.text.notices import refusal
from blockdraft.text.tokenizer import LONG_TEXT

logger = logging.getLogger(__name__)

CLIENT_LEFT = 499

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Endpoint:
    def __init__(self, service: Service, protocol: type[Adapter]) -> None:
        self._service, self._protocol = service, protocol

    def add_to(self, app: FastAPI, path: str) -> None:
        app.router.routes.append(Route(path, self, methods=["POST"]))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, status = _Exchange(self._service, self._protocol, scope, receive, send), CLIENT_LEFT
        try:
            await exchange.answer()
            status = 200
            self._service.metrics.latency.observe(time.perf_counter() - exchange.arrived)
        except (requests.ClientDisconnect, OSError):
            pass
        except Exception as error:
            response = self._protocol.error_response(error if isinstance(error, ApiError) else _fault(error))
            status = response.status_code
            with suppress(OSError, TimeoutError):
                await asyncio.wait_for(exchange.refuse(response), 1)  # the client may have stopped reading
        finally:
            self._service.metrics.requests.labels(status).inc()


class _Exchange:
    def __init__(
        self, service: Service, protocol: type[Adapter], scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._service, self._protocol = service, protocol
        self._scope, self._receive, self._send = scope, receive, send
        self.arrived, self._streaming, self._left = time.perf_counter(), False, False
        self._inputs_field = protocol.renamed.get("prompt", "prompt")
        self._require_inputs = partial(require_inputs, settings=service.settings, field=self._inputs_field)

    async def answer(self) -> None:
        service = self._service
        http = requests.Request(self._scope, self._receive)
        service.authorise(http.headers.get("authorization"), self._protocol.scheme)
        with service.request_slot():
            adapter = await self._read(http)
            seconds = min(adapter.request.timeout or service.settings.timeout, service.settings.timeout)
            try:
                with service.input_slots(len(adapter.request.prompts)):
                    async with asyncio.timeout(seconds - (time.perf_counter() - self.arrived)) as deadline:
                        watcher = asyncio.create_task(self._watch(deadline))
                        try:
                            await self._complete(adapter)
                        finally:
                            watcher.cancel()
            except TimeoutError as error:
                if self._left:
                    raise requests.ClientDisconnect from None
                raise ApiError(
                    504, f"The request passed its deadline of {seconds:g} s. Send less at once."
                ) from error

    async def refuse(self, response: Response) -> None:
        if self._streaming:
            await self._event(bytes(response.body), last=True)
        else:
            await response(self._scope, self._receive, self._send)

    async def _read(self, http: requests.Request) -> Adapter:
        service = self._service
        body = await read_body(http, service.settings)
        parse = partial(self._protocol, service, http, body)
        try:
            adapter = await asyncio.to_thread(parse) if len(body) > LONG_TEXT else parse()
        except OptionError as error:  # An adapter has worded it in its protocol's names.
            raise ApiError(400, error.reason, error.field) from error
        request = adapter.request
        self._require_inputs(len(request.prompts))
        service.require_name(request.model or service.name)
        if (request.max_tokens or 0) > service.max_tokens:
            field = adapter.renamed.get("max_tokens", "max_tokens")
            raise ApiError(
                400, f"`{field}` is {request.max_tokens}. Give at most {service.max_tokens}.", field
            )
        return adapter

    async def _watch(self, deadline: asyncio.Timeout) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._left = True
        if not deadline.expired():
            deadline.reschedule(0)

    async def _complete(self, adapter: Adapter) -> None:
        request, (submission, options) = adapter.request, await self._prepare(adapter)
        tokenizer = self._service.generator.tokenizer.variant(pretokenized=options.pretokenized)
        choices = [
            Choice(
                index,
                request.stops,
                tokenizer,
                spans=answer.spans if request.spans else None,
                with_logprobs=options.logprobs,
                warnings=answer.warnings,
            )
            for index, answer in enumerate(submission.answers)
        ]
        # A prompt has taken one slot so far, and takes one for each beam or sample of each sentence.
        hypotheses = sum(int(decoded.options.num_beams) for decoded in submission.requests)
        with self._service.input_slots(max(hypotheses - len(request.prompts), 0)), submission:
            if request.stream:
                await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                self._streaming = True
                async for part in self._parts(adapter, submission, choices):
                    for event in adapter.events(part):
                        await self._event(msgspec.json.encode(event))
            else:
                last = {part["index"]: part async for part in self._parts(adapter, submission, choices)}
        usage = _usage(submission, choices, options.num_hypotheses)
        if not request.stream:
            kept = _best_of(choices, options.num_hypotheses, request.choices(options))
            whole = (last[old] | choices[old].whole() | {"index": new} for new, old in enumerate(kept))
            response = await asyncio.to_thread(lambda: adapter.response(list(whole), usage))
            return await response(self._scope, self._receive, self._send)
        if request.stream_options and request.stream_options.include_usage:
            await self._event(msgspec.json.encode(adapter.usage_event(usage)))
        return await self._event(b"[DONE]", last=True)

    async def _prepare(self, adapter: Adapter) -> tuple[Submission, Options]:
        service, request, sources = self._service, adapter.request, count(1)
        try:
            options = request.options(service.settings.options)
            self._require_inputs(len(request.prompts) * options.num_hypotheses)
            if options.strict and adapter.warnings:
                raise ApiError(422, refusal(adapter.warnings[0]).worded(as_field))
            submission = await service.generator.prepare(
                request.prompts,
                options,
                streamed=bool(request.stream or request.stops),
                spelling=partial(as_field, renamed=adapter.renamed),
                on_source=lambda: self._require_inputs(next(sources)),
                separated=True,
                reader=adapter.reader,
            )
        except OptionError as error:
            raise to_api_error(error, adapter.renamed) from error
        for index, answer in enumerate(submission.answers):
            if not answer.decodings and (cause := answer.result().error):
                failed = index // options.num_hypotheses
                raise ApiError(400, f"Input {failed}: {cause}", self._inputs_field)
        return submission, options

    async def _parts(
        self, adapter: Adapter, submission: Submission, choices: list[Choice]
    ) -> AsyncIterator[Part]:
        def take(index: int, chunk: Chunk) -> Part | None:
            if chunk.result is not None and chunk.result.error:
                failed = index * len(adapter.request.prompts) // len(choices)
                is_refused = submission.answers[index].is_refused
                if is_refused:
                    self._service.metrics.count_warnings(submission.answers[index])
                raise ApiError(422 if is_refused else 500, f"Input {failed}: {chunk.result.error}")
            return choices[index].take(chunk)

        async for index, part in submission.achunks(take):
            if part:
                if part["finish_reason"]:
                    submission.drop(index)  # a stop string may have ended it early
                    self._service.metrics.observe(submission.answers[index], self.arrived)
                    if not submission.answers[index].rank:  # A beam search is counted once.
                        self._service.metrics.count_warnings(submission.answers[index])
                    if adapter.warnings:
                        part["warnings"] = adapter.warnings + part.get("warnings", [])
                yield part

    async def _event(self, data: bytes, *, last: bool = False) -> None:
        await self._send(
            {"type": "http.response.body", "body": b"data: %b\n\n" % data, "more_body": not last}
        )


def _fault(error: Exception) -> ApiError:
    """An unexpected message may quote a user's text, so only its type and place are logged."""
    if isinstance(error, BlockdraftError):
        return ApiError(500, str(error))
    place = traceback.extract_tb(error.__traceback__)[-1]
    logger.error("A request failed with %s at %s:%s", type(error).__name__, place.filename, place.lineno)
    return ApiError(500, f"The server failed with {type(error).__name__}. Report this, with its log.")


def _best_of(choices: list[Choice], decoded: int, wanted: int) -> list[int]:
    """Return the indices of the best of each prompt's `decoded` choices, by mean log-probability."""
    groups = [list(range(start, start + decoded)) for start in range(0, len(choices), decoded)]
    for group in groups if wanted < decoded else ():
        group.sort(key=lambda index: -choices[index].mean_logprob)
    return [index for group in groups for index in group[:wanted]]


def _usage(submission: Submission, choices: list[Choice], per_prompt: int) -> Usage:
    prompt = sum(answer.source_tokens for answer in submission.answers[::per_prompt])
    completion = sum(choice.tokens for choice in choices)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
