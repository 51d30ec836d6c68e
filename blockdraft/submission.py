"""Answers that are being decoded for one caller, who may block, await or stream."""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Self, TypeVar

from blockdraft.errors import ClosedError
from blockdraft.results import Chunk
from blockdraft.runtime.core import Runtime
from blockdraft.runtime.loop import WAS_CLOSED
from blockdraft.runtime.request import Call, Request
from blockdraft.text.answer import Answer
from blockdraft.text.decoding import Decoding

Part = TypeVar("Part")


class _Progress:
    """The loop reports requests here, and the caller collects them."""

    def __init__(self) -> None:
        self.requests = SimpleQueue[Request]()
        self.wake: Callable[[], object] = lambda: None

    def report(self, request: Request) -> None:
        self.requests.put(request)
        with suppress(RuntimeError):  # The caller's event loop may have closed.
            self.wake()


class Submission:
    """A context manager: entering submits the answers, and leaving gives up those that are unfinished.

    Chunks come with the index of their answer. Unless it is streamed, an answer has one chunk, its last.
    """

    def __init__(self, answers: list[Answer], runtime: Runtime, *, streamed: bool) -> None:
        self.answers, self._runtime, self._progress = answers, runtime, _Progress()
        self._call = Call(self._progress.report, streamed)
        self._unfinished = set(range(len(answers)))
        self._changed = {index for index in self._unfinished if streamed or answers[index].done}
        self._readers = defaultdict[Decoding, set[int]](set)  # The hypotheses of a beam search share one.
        for index, answer in enumerate(answers):
            for decoding in answer.decodings:
                self._readers[decoding].add(index)
        self._waiting = defaultdict[Request, list[Decoding]](list)  # A request's own decoding comes first.
        self.requests = [request for decoding in self._readers for request in self._new_requests(decoding)]

    def __enter__(self) -> Self:
        self._runtime.loop.submit(self._call, self.requests)
        return self

    def __exit__(self, *exception: object) -> None:
        for index in range(len(self.answers)):
            self.drop(index)

    def drop(self, index: int) -> None:
        self._unfinished.discard(index)
        for decoding in self.answers[index].decodings:
            self._readers[decoding].discard(index)
            self._cancel_if_unread(decoding)

    def chunks(self) -> Iterator[tuple[int, Chunk]]:
        while self._unfinished:
            if not self._changed:
                self._note(self._progress.requests.get())
            yield from self._collect()

    async def achunks(self, convert: Callable[[int, Chunk], Part]) -> AsyncIterator[tuple[int, Part]]:
        """Checks, detokenising and `convert` run in a thread, so that the event loop does no text work."""
        import asyncio

        event_loop, reported = asyncio.get_running_loop(), asyncio.Event()
        self._progress.wake = lambda: event_loop.call_soon_threadsafe(reported.set)

        def collect() -> list[tuple[int, Part]]:
            return [(index, convert(index, chunk)) for index, chunk in self._collect()]

        while self._unfinished:
            while not self._changed and self._progress.requests.empty():
                reported.clear()
                await reported.wait()
            for index, part in await asyncio.to_thread(collect):
                yield index, part

    def _collect(self) -> Iterator[tuple[int, Chunk]]:
        """Let the tasks of finished requests go on, and yield what is new in each answer."""
        for _ in range(self._progress.requests.qsize()):
            self._note(self._progress.requests.get())
        changed, self._changed = sorted(self._changed & self._unfinished), set()
        for index in changed:
            answer = self.answers[index]
            if (self._call.streamed or answer.done) and (chunk := answer.next_chunk()):
                if chunk.result:
                    self.drop(index)  # A limit or an error may have ended it before its last segment.
                yield index, chunk

    def _note(self, request: Request) -> None:
        for decoding in self._waiting.get(request, ()):
            self._changed.update(self._readers[decoding])
        for decoding in self._waiting.pop(request, ()) if request.finish_reason else ():
            try:
                self._resume(decoding, request)
            except ClosedError:  # A closed runtime takes no further attempt.
                decoding.fail(WAS_CLOSED)

    def _resume(self, decoding: Decoding, request: Request) -> None:
        if decoding.done:  # Closing has failed it.
            return
        is_last = decoding.waiting == [request]
        decoding.resume(request)
        if is_last and decoding.waiting:
            self._runtime.loop.submit(self._call, self._new_requests(decoding))
            self._cancel_if_unread(decoding)  # Its caller may have left in the meantime.

    def _new_requests(self, decoding: Decoding) -> list[Request]:
        """Note what a decoding waits for, and return the requests that no other has submitted."""
        new = [request for request in decoding.waiting if request not in self._waiting]
        for request in decoding.waiting:
            self._waiting[request].append(decoding)
        return new

    def _cancel_if_unread(self, decoding: Decoding) -> None:
        for request in () if self._readers[decoding] else tuple(decoding.waiting):
            request.cancel()
