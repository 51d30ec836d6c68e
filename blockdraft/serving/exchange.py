"""A request in any protocol, as a bare ASGI endpoint: one task owns it from first byte to last."""

import asyncio
import time
import traceback
import uuid
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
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
from blockdraft.serving.body import read_body
from blockdraft.serving.choice import Choice
from blockdraft.serving.errors import ApiError
from blockdraft.serving.limits import require_inputs, require_size
from blockdraft.serving.protocol import MAX_ASKED_TOKENS, as_field, to_api_error
from blockdraft.serving.protocols.adapter import Adapter, Part, Usage
from blockdraft.serving.request_log import Entry
from blockdraft.serving.service import Service
from blockdraft.submission import Submission
from blockdraft.text.answer import Answer
from blockdraft.text.notices import refusal
from blockdraft.text.tokenizer import LONG_TEXT

_PIECE_BYTES = 1 << 16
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
        await _Exchange(self._service, self._protocol, scope, receive, send).run()


class _Exchange:
    def __init__(
        self, service: Service, protocol: type[Adapter], scope: Scope, receive: Receive, send: Send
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

    async def _answer(self) -> None:
        service = self._service
        http = requests.Request(self._scope, self._receive)
        service.authorise(http.headers.get("authorization"), self._protocol.scheme)
        with service.request_slot() as models:
            adapter = await self._read(http, self._protocol(service, models, self._entry.id))
            seconds = min(adapter.request.timeout or service.settings.timeout, service.settings.timeout)
            try:
                with service.input_slots(len(adapter.request.prompts)):
                    async with asyncio.timeout(seconds - (time.perf_counter() - self._arrived)) as deadline:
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

    async def _refuse(self, response: Response) -> None:
        if self._is_streaming:
            await self._event(bytes(response.body), last=True)
        elif not self._has_begun:
            await self._respond(response)

    async def _read(self, http: requests.Request, adapter: Adapter) -> Adapter:
        body = await read_body(http, self._service.settings)
        parse = partial(adapter.parse, http, body)
        try:
            adapter.request = request = await asyncio.to_thread(parse) if len(body) > LONG_TEXT else parse()
        except OptionError as error:  # An adapter has worded it in its protocol's names.
            raise ApiError(400, error.reason, error.field) from error
        model = adapter.model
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
        return adapter

    async def _watch(self, deadline: asyncio.Timeout) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._left = True
        if not deadline.expired():
            deadline.reschedule(0)

    async def _complete(self, adapter: Adapter) -> None:
        request, (submission, options) = adapter.request, await self._prepare(adapter)
        tokenizer = adapter.model.generator.tokenizer.variant(pretokenized=options.pretokenized)
        choices = [
            Choice(
                index,
                request.stops,
                tokenizer,
                spans=answer.spans if request.spans else None,
                with_logprobs=options.logprobs,
                warnings=answer.warnings,
                tokens_through=answer.tokens_through,
                is_scored=options.logprobs or options.uses_beams or options.num_hypotheses > 1,
            )
            for index, answer in enumerate(submission.answers)
        ]
        # A prompt has taken one slot so far, and takes one for each beam or sample of each sentence.
        hypotheses = sum(int(decoded.options.num_beams) for decoded in submission.requests)
        with self._service.input_slots(max(hypotheses - len(request.prompts), 0)), submission:
            if request.stream:
                await self._begin(200, _STREAM_HEADERS)
                self._is_streaming = True
                async for part in self._parts(adapter, submission, choices):
                    for event in adapter.events(part):
                        await self._event(msgspec.json.encode(event))
            else:
                last = {part["index"]: part async for part in self._parts(adapter, submission, choices)}
        usage = _usage(submission, choices, options.num_hypotheses)
        self._entry.prompt_tokens = usage["prompt_tokens"]
        self._entry.completion_tokens = usage["completion_tokens"]
        if not request.stream:
            kept = _best_of(choices, options.num_hypotheses, request.choices(options))
            whole = (last[old] | choices[old].whole() | {"index": new} for new, old in enumerate(kept))
            response = await asyncio.to_thread(lambda: adapter.response(list(whole), usage))
            return await self._respond(response)
        if request.stream_options and request.stream_options.include_usage:
            await self._event(msgspec.json.encode(adapter.usage_event(usage)))
        return await self._event(b"[DONE]", last=True)

    async def _prepare(self, adapter: Adapter) -> tuple[Submission, Options]:
        model, request, sources, prompts = adapter.model, adapter.request, count(1), count()

        def refuse_failed(answer: Answer) -> None:
            index = next(prompts)
            if answer.error:
                raise ApiError(400, f"Input {index}: {answer.result().error}", self._inputs_field)

        try:
            options = request.options(model.options)
            check = partial(
                require_size, request.prompts, options, self._service.settings, self._inputs_field
            )
            await asyncio.to_thread(check) if sum(map(len, request.prompts)) > LONG_TEXT else check()
            if options.strict and adapter.warnings:
                raise ApiError(422, refusal(adapter.warnings[0]).worded(as_field))
            submission = await model.generator.prepare(
                request.prompts,
                # A beam that a stop string cuts short is scored by its tokens.
                replace(options, logprobs=True) if request.stops and options.uses_beams else options,
                streamed=bool(request.stream or request.stops),
                spelling=partial(as_field, renamed=adapter.renamed),
                on_source=lambda: self._require_inputs(next(sources), alternatives=options.top_logprobs),
                on_answer=refuse_failed,
                separated=True,
                reader=adapter.reader,
            )
        except OptionError as error:
            raise to_api_error(error, adapter.renamed) from error
        return submission, options

    async def _parts(
        self, adapter: Adapter, submission: Submission, choices: list[Choice]
    ) -> AsyncIterator[Part]:
        def take(index: int, chunk: Chunk) -> Part | None:
            if chunk.result is not None and chunk.result.error:
                failed = index * len(adapter.request.prompts) // len(choices)
                is_refused = submission.answers[index].is_refused
                if is_refused:
                    self._note_warnings(submission.answers[index])
                raise ApiError(422 if is_refused else 500, f"Input {failed}: {chunk.result.error}")
            return choices[index].take(chunk)

        async for index, part in submission.achunks(take):
            if part:
                if part["finish_reason"]:
                    submission.drop(index)  # a stop string may have ended it early
                    self._service.metrics.observe(submission.answers[index], self._arrived, self._entry)
                    if not submission.answers[index].rank:  # A beam search is counted once.
                        self._note_warnings(submission.answers[index])
                    if adapter.warnings:
                        part["warnings"] = adapter.warnings + part.get("warnings", [])
                yield part

    def _note_warnings(self, answer: Answer) -> None:
        for kind in answer.warnings().values():
            self._entry.warnings[kind] = self._entry.warnings.get(kind, 0) + 1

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
