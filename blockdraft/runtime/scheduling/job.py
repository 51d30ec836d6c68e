"""Inputs that are decoded in the background, awaited from an event loop."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from typing import Self, TypeVar

from blockdraft.results import Chunk
from blockdraft.runtime.scheduling.answer import Answer
from blockdraft.runtime.scheduling.request import Request, ignore
from blockdraft.runtime.scheduling.scheduler import Scheduler

Part = TypeVar("Part")


class Job:
    """A context manager: entering submits the inputs, and leaving gives up those that are unfinished."""

    def __init__(self, answers: list[Answer], scheduler: Scheduler, *, streamed: bool) -> None:
        self.answers, self._scheduler, self._streamed = answers, scheduler, streamed
        self._loop, self._wake = asyncio.get_running_loop(), asyncio.Event()
        self._unfinished, self._changed = set(range(len(answers))), set(range(len(answers)))
        self._readers = defaultdict[Request, set[int]](set)  # the hypotheses of a beam search share one
        for index, answer in enumerate(answers):
            for request in answer.requests:
                self._readers[request].add(index)

    @property
    def requests(self) -> list[Request]:
        return list(self._readers)

    def __enter__(self) -> Self:
        for request, indices in self._readers.items():
            request.on_progress = partial(self._on_progress, tuple(indices), request)
        self._scheduler.submit(self.requests, in_background=True, in_order=self._streamed)
        return self

    def __exit__(self, *exception: object) -> None:
        for index in range(len(self.answers)):
            self.drop(index)

    def drop(self, index: int) -> None:
        self._unfinished.discard(index)
        for request in self.answers[index].requests:
            self._readers[request].discard(index)
            if not self._readers[request]:
                request.finish("error", "Cancelled.")
                request.on_progress = ignore  # or a cycle would keep it until the next collection

    def chunks(self) -> AsyncIterator[tuple[int, Chunk]]:
        """With the index of their input. Unless streamed, each input has one chunk, its last."""
        return self.converted(lambda index, chunk: chunk)

    async def converted(self, convert: Callable[[int, Chunk], Part]) -> AsyncIterator[tuple[int, Part]]:
        """Detokenising and `convert` run in a thread, so that the event loop does no text work."""

        def collect(indices: list[int]) -> list[tuple[int, Chunk, Part]]:
            chunks = ((index, self.answers[index].next_chunk()) for index in indices)
            return [(index, chunk, convert(index, chunk)) for index, chunk in chunks if chunk]

        while self._unfinished:
            if not self._changed:
                self._wake.clear()
                await self._wake.wait()
            changed, self._changed = sorted(self._changed & self._unfinished), set()
            ready = [index for index in changed if self._streamed or self.answers[index].done]
            for index, chunk, part in await asyncio.to_thread(collect, ready) if ready else ():
                if chunk.result:
                    self._unfinished.discard(index)
                yield index, part

    def _on_progress(self, indices: tuple[int, ...], request: Request) -> None:
        """Called by the thread that steps."""
        if self._streamed or request.finish_reason:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._mark_changed, indices)

    def _mark_changed(self, indices: tuple[int, ...]) -> None:
        self._changed.update(indices)
        self._wake.set()
