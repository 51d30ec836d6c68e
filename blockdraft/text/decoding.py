"""One segment while it is being decoded.

A task is a generator: it yields the requests that it waits for, is resumed once they have been decoded, and
returns its outputs. So it reads from top to bottom, and does not know whether its caller blocks, awaits or
streams.
"""

from collections.abc import Generator, Iterable
from typing import NamedTuple, TypeVar

from blockdraft.errors import InputError, Message
from blockdraft.runtime.request import Request
from blockdraft.text.documents import Segment
from blockdraft.text.output import Attempt, Output

Value = TypeVar("Value")


class Wait(NamedTuple):
    requests: list[Request]
    streamed: Attempt | None = None  # This is set if the attempt's text will stand just as it is written.


Task = Generator[Wait, None, Value]
Outputs = list[list[Output]]  # Each hypothesis has one output, or one for each clause of its segment.


class Decoding:
    """It starts its task at once, so a source that cannot be decoded raises an `InputError` here."""

    def __init__(self, task: Task[Outputs], segment: Segment) -> None:
        self._task, self.segment = task, segment
        self.done, self.outputs = False, Outputs()
        self.error: str | Message | None = None
        self.requests: list[Request] = []  # These are all that it has waited for.
        self.waiting: list[Request] = []
        self._advance()
        self.source_tokens = sum(request.source.length for request in self.requests)

    def resume(self, request: Request) -> None:
        """Take note of a finished request. After the last of them, there may be new ones to submit."""
        self.waiting.remove(request)
        self.error = self.error or request.error
        if self.waiting:
            return
        try:
            if self.error is None:
                self._advance()
        except InputError as error:
            self.error = error.args[0]
        self.done = not self.waiting

    def fail(self, error: str) -> None:
        self.waiting, self.error, self.done = [], error, True

    def _advance(self) -> None:
        try:
            requests, self.streamed = next(self._task)
            self.waiting = list(requests)
            self.requests += requests
        except StopIteration as end:
            self.waiting, self.streamed, self.outputs, self.done = [], None, end.value, True


def together(tasks: Iterable[Task[Value]]) -> Task[list[Value]]:
    """Run tasks side by side, so that their requests share passes. Return what each of them returns."""
    running, values = dict(enumerate(tasks)), dict[int, Value]()
    while running:
        requests = []
        for index, task in list(running.items()):
            try:
                requests += next(task).requests
            except StopIteration as end:
                values[index] = end.value
                del running[index]
        if requests:
            yield Wait(requests)
    return [values[index] for index in sorted(values)]
