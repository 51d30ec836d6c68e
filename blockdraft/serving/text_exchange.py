"""A request to a model of text, in any protocol."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from itertools import count

import msgspec
from starlette import requests

from blockdraft.options import Options
from blockdraft.results import Chunk
from blockdraft.serving.body import read_body
from blockdraft.serving.choice import Choice
from blockdraft.serving.errors import ApiError
from blockdraft.serving.exchange import Exchange
from blockdraft.serving.limits import require_size
from blockdraft.serving.protocol import CompletionRequest, as_field
from blockdraft.serving.protocols.adapter import Part, TextAdapter, Usage
from blockdraft.submission import Submission
from blockdraft.text.answer import Answer
from blockdraft.text.tokenizer import LONG_TEXT


class TextExchange(Exchange[TextAdapter]):
    async def _read(self, http: requests.Request, adapter: TextAdapter) -> CompletionRequest:
        body = await read_body(http, self._service.settings)
        parse = partial(adapter.parse, http, body)
        return await asyncio.to_thread(parse) if len(body) > LONG_TEXT else parse()

    async def _complete(self, adapter: TextAdapter) -> None:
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
                await self._begin_stream()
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

    async def _prepare(self, adapter: TextAdapter) -> tuple[Submission, Options]:
        model, request, sources, prompts = adapter.model, adapter.request, count(1), count()

        def refuse_failed(answer: Answer) -> None:
            index = next(prompts)
            if answer.error:
                raise ApiError(400, f"Input {index}: {answer.result().error}", self._inputs_field)

        options = request.options(model.options)
        check = partial(require_size, request.prompts, options, self._service.settings, self._inputs_field)
        await asyncio.to_thread(check) if sum(map(len, request.prompts)) > LONG_TEXT else check()
        self._require_no_warning(adapter, options)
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
        return submission, options

    async def _parts(
        self, adapter: TextAdapter, submission: Submission, choices: list[Choice]
    ) -> AsyncIterator[Part]:
        def take(index: int, chunk: Chunk) -> Part | None:
            if chunk.result is not None and chunk.result.error:
                failed = index * len(adapter.request.prompts) // len(choices)
                is_refused = submission.answers[index].is_refused
                if is_refused:
                    self._note_warnings(submission.answers[index].warnings().values())
                raise ApiError(422 if is_refused else 500, f"Input {failed}: {chunk.result.error}")
            return choices[index].take(chunk)

        async for index, part in submission.achunks(take):
            if part:
                if part["finish_reason"]:
                    submission.drop(index)  # a stop string may have ended it early
                    self._service.metrics.observe(submission.answers[index], self._arrived, self._entry)
                    if not submission.answers[index].rank:  # A beam search is counted once.
                        self._note_warnings(submission.answers[index].warnings().values())
                    if adapter.warnings:
                        part["warnings"] = adapter.warnings + part.get("warnings", [])
                yield part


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
