"""Close connections that send no request.

uvicorn has no setting for this: its one timer starts only after a response, and stops at the next byte.
"""

import time
from collections.abc import Iterable
from typing import Any

IDLE_SECONDS = 10.0  # A client has this long to send a whole header, after connecting or after a response.


class IdleConnections:
    def __init__(self, timeout: float) -> None:
        """A client has `timeout` seconds to read the end of a response."""
        self._timeout = timeout
        self._since: dict[tuple[object, object], float] = {}  # A key is a connection and its last request.

    def close(self, connections: Iterable[Any]) -> None:
        now = time.monotonic()
        idle = [
            (each, each.cycle) for each in connections if each.cycle is None or each.cycle.response_complete
        ]
        self._since = {key: self._since.get(key, now) for key in idle}
        for connection, cycle in idle:
            limit = self._timeout if connection.transport.get_write_buffer_size() else IDLE_SECONDS
            if now - self._since[connection, cycle] > limit:
                connection.transport.abort()
