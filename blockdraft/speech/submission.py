"""Transcriptions that are being decoded for one caller, who may block or await."""

import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from contextlib import suppress
from queue import SimpleQueue

from blockdraft.results import TranscriptChunk
from blockdraft.runtime.core import Runtime
from blockdraft.runtime.request import Call, Request
from blockdraft.speech.whisper import Task

Numbered = tuple[int, TranscriptChunk]


class SpeechSubmission:
    """It runs up to `width` tasks side by side. Closing its iterator gives up those that are unfinished."""

    def __init__(self, tasks: Iterable[Task[None]], runtime: Runtime, width: int, *, live: bool) -> None:
        self._unstarted, self._runtime, self._width = enumerate(tasks), runtime, width
        self._call, self._reported = Call(self._report, live), SimpleQueue[Request]()
        self._ready, self._waiting = deque[tuple[int, Task[None]]](), dict[Request, tuple[int, Task[None]]]()
        self._wake: Callable[[], object] = lambda: None
        self._lock = threading.Lock()  # A cancelled coroutine leaves a thread at work on a task.

    def chunks(self) -> Generator[Numbered, None, None]:
        try:
            while (chunk := self._next_chunk()) or self._waiting:
                if chunk:
                    yield chunk
                else:
                    self._note(self._reported.get())
        finally:
            self._close()

    async def achunks(self) -> AsyncGenerator[Numbered, None]:
        """Tasks run in a thread, so that the event loop decodes no audio."""
        import asyncio

        event_loop, reported = asyncio.get_running_loop(), asyncio.Event()
        self._wake = lambda: event_loop.call_soon_threadsafe(reported.set)
        try:
            while (chunk := await asyncio.to_thread(self._next_chunk)) or self._waiting:
                if chunk:
                    yield chunk
                while not chunk and self._reported.empty():
                    reported.clear()
                    await reported.wait()
        finally:
            await asyncio.shield(event_loop.run_in_executor(None, self._close))

    def _report(self, request: Request) -> None:
        self._reported.put(request)
        with suppress(RuntimeError):  # The caller's event loop may have closed.
            self._wake()

    def _note(self, request: Request) -> None:
        if request in self._waiting:
            self._ready.append(self._waiting.pop(request))

    def _next_chunk(self) -> Numbered | None:
        """Run tasks until one has a chunk. Return None once all are waiting or finished."""
        with self._lock:
            while True:
                for _ in range(self._reported.qsize()):
                    self._note(self._reported.get())
                if not self._ready:
                    if len(self._waiting) == self._width or (new := next(self._unstarted, None)) is None:
                        return None
                    self._ready.append(new)
                index, task = self._ready[0]
                if isinstance(yielded := next(task, None), TranscriptChunk):
                    return index, yielded
                self._ready.popleft()
                if yielded is not None:
                    self._waiting[yielded] = index, task
                    if not hasattr(yielded, "call"):  # If it is live, a task waits for it many times.
                        self._runtime.loop.submit(self._call, [yielded])

    def _close(self) -> None:
        with self._lock:
            for _, task in (*self._ready, *self._waiting.values()):
                task.close()
            self._unstarted, self._ready, self._waiting = enumerate(()), deque(), {}
