"""The limits on a connection for which uvicorn has no setting.

Its one timer starts only after a response and stops at the next byte, and its limit on connections acts only
once a whole header has come.
"""

import asyncio
import sys
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from blockdraft.serving.guard import LARGE_HEADER

IDLE_SECONDS = 10.0  # A client has this long to send a whole header, after connecting or after a response.
MAX_CONNECTIONS = 2048


class Connection(H11Protocol):
    _is_refused = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(IDLE_SECONDS, self._close_if_idle)
        # The connection that has been idle longest makes way, so no client can lock others out.
        if len(self.connections) > MAX_CONNECTIONS:
            others: Any = self.connections
            oldest = min((each for each in others if each._is_idle), key=lambda each: each._timer.when())
            self.connections.discard(oldest)
            oldest.transport.abort()

    def on_response_complete(self) -> None:
        self._timer.cancel()
        self._timer = self.loop.call_later(IDLE_SECONDS, self._close_if_idle)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not self._is_refused:
            super().data_received(data)

    def send_400_response(self, msg: str) -> None:
        """h11 knows that a header is too large, and uvicorn would not say so."""
        if getattr(sys.exception(), "error_status_hint", None) != 431 or not self._is_idle:
            return super().send_400_response(msg)
        self._is_refused = True  # The rest is read and dropped, since a reset would discard this answer.
        head = "HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\ncontent-type: text/plain"
        self.transport.write(f"{head}\r\ncontent-length: {len(LARGE_HEADER)}\r\n\r\n{LARGE_HEADER}".encode())
        return self.transport.write_eof()

    @property
    def _is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _close_if_idle(self) -> None:
        if self._is_idle:
            self.transport.close()  # It first sends the end of any response.
