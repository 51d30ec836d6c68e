"""Which waiting requests get rows. Only the loop's thread uses it, so it needs no lock."""

from collections import Counter, deque
from collections.abc import Collection, Iterator

from blockdraft.engines.base import Capabilities
from blockdraft.runtime.request import Call, Request

SHORT_SOURCE_TOKENS = 256  # Length class 0 ends here, and each further class is four times as long.
MAX_WAIT_PASSES = 16  # After so many, a call without a row takes one from a call that has several.

_MAX_ENCODED_TOKENS = 1024  # This bounds what is admitted at once. One source may exceed it.


class Scheduler:
    """The batch's limits hold for each length class, so short sources never queue behind long ones."""

    def __init__(self, capabilities: Capabilities) -> None:
        self._capabilities, self._passes = capabilities, 0
        self._waiting: dict[Call, deque[Request]] = {}  # Calls take turns in this order.
        self.admitted: list[Request] = []  # These are being encoded or are running, the oldest first.

    @property
    def requests(self) -> list[Request]:
        return [*self.admitted, *(request for queue in self._waiting.values() for request in queue)]

    def add(self, call: Call, requests: list[Request]) -> None:
        """Queue them ahead of the call's others, since they continue work that the call has begun."""
        if call.length_class is None:
            longest = max(request.source.length for request in requests)
            call.length_class = _length_class(longest) if self._capabilities.encodes_concurrently else 0
            call.served_at = self._passes
        if not call.streamed:  # With the longest first, neighbours need little padding.
            requests = sorted(requests, key=lambda request: -request.source.length)
        self._waiting.setdefault(call, deque()).extendleft(reversed(requests))

    def schedule(self, busy: Collection[int | None]) -> Iterator[tuple[list[Request], list[Request]]]:
        """For each length class that is not `busy`, yield those that join, and those that must make way."""
        for length_class in {call.length_class for call in self._waiting}.difference(busy):
            yield self._admit(length_class)

    def next_passes(self, running: list[Request]) -> list[list[Request]]:
        """Return the rows of each pass of this turn. That is one pass of them all, with two exceptions.

        A suspect has a pass of its own. And where many long rows would slow a few short ones, they sit out
        some passes, so that each side gets about half of the time.
        """
        shortest = min(request.call.length_class or 0 for request in running)
        short = [request for request in running if request.call.length_class == shortest]
        period = 1 + (len(running) - len(short)) // (2 * len(short))
        rows = short if self._passes % period else running
        together = [request for request in rows if not request.runs_alone]
        return [[request] for request in running if request.runs_alone] + ([together] if together else [])

    def record_pass(self, batch: list[Request]) -> None:
        self._passes += 1
        for request in batch:
            request.call.served_at = self._passes

    def release(self, request: Request) -> None:
        """Take its row away. Unless it has finished, it starts again later."""
        self.admitted.remove(request)
        if request.finish_reason is None:
            request.restart()
            self.add(request.call, [request])

    def clear(self) -> None:
        self._waiting, self.admitted = {}, []

    def _admit(self, length_class: int | None) -> tuple[list[Request], list[Request]]:
        batch = [request for request in self.admitted if request.call.length_class == length_class]
        held, room = Counter(request.call for request in batch), _MAX_ENCODED_TOKENS
        joining: list[Request] = []
        while room > 0 and (calls := [call for call in self._waiting if call.length_class == length_class]):
            call = min(calls, key=held.__getitem__)
            if (request := self._waiting[call][0]).finish_reason is None:
                if not self._fits([*batch, request]):
                    is_overdue = not held[call] and self._passes - call.served_at >= MAX_WAIT_PASSES
                    return joining, self._displaced(batch, request) if is_overdue and not joining else []
                for members in (batch, joining, self.admitted):
                    members.append(request)
                held[call] += 1
                room -= request.source.length
            queue = self._waiting.pop(call)
            queue.popleft()
            if queue:
                self._waiting[call] = queue
        return joining, []

    def _displaced(self, batch: list[Request], newcomer: Request) -> list[Request]:
        """Return the newest rows of the calls that hold most, if their leaving lets the newcomer in."""
        staying, held = list(batch), Counter(request.call for request in batch)
        while not self._fits([*staying, newcomer]):
            request = max(reversed(staying), key=lambda request: held[request.call])
            if held[request.call] == 1:
                return []
            held[request.call] -= 1
            staying.remove(request)
        return [request for request in batch if request not in staying]

    def _fits(self, batch: list[Request]) -> bool:
        if len(batch) > self._capabilities.max_rows:
            return False
        padded_tokens = len(batch) * max(request.source.length for request in batch)
        return len(batch) == 1 or all(
            not request.runs_alone
            and len(batch) <= request.options.batch_size
            and padded_tokens <= request.options.batch_tokens
            for request in batch
        )


def _length_class(length: int) -> int:
    return (((length - 1) // SHORT_SOURCE_TOKENS).bit_length() + 1) // 2
