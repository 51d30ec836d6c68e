"""One segment while it is being decoded.

A task is a generator: it yields an attempt, is resumed once that has been decoded, and returns the attempt
that stands. So it reads from top to bottom, and does not know whether its caller blocks, awaits or streams.
"""

from collections.abc import Generator
from typing import NamedTuple

from blockdraft.runtime.request import Request
from blockdraft.text.prompt import Prompt


class Attempt(NamedTuple):
    prompt: Prompt
    request: Request


Attempts = Generator[Attempt, None, Attempt]


class Decoding:
    """`prompt` and `request` are those of the current attempt, or in the end of the one that stands."""

    def __init__(self, task: Attempts) -> None:
        self._task, self.done = task, False
        self.prompt, self.request = next(task)
        self.requests = [self.request]  # Every attempt adds one.

    def resume(self) -> None:
        """Go on once `request` has finished. Unless that ends the task, there is a new request to submit."""
        try:
            self.prompt, self.request = next(self._task)
            self.requests.append(self.request)
        except StopIteration as end:
            self.prompt, self.request = end.value
            self.done = True
