"""Run the routes on uvicorn."""

import asyncio
import logging
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Self

import uvicorn

from blockdraft.errors import BlockdraftError, summarise
from blockdraft.serving.app import create_app
from blockdraft.serving.connections import MAX_CONNECTIONS, Connection
from blockdraft.serving.service import Service
from blockdraft.serving.settings import MAX_HEADER_BYTES

logger = logging.getLogger(__name__)

_BACKLOG = 512


class Hangups:
    """Notes each SIGHUP until it is taken. By default the signal would end the process."""

    _is_pending = False

    @contextmanager
    def handled(self) -> Iterator[Self]:
        with ExitStack() as stack:
            if hasattr(signal, "SIGHUP"):  # Windows has none.
                stack.callback(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, self.note))
            yield self

    def note(self, *signalled: object) -> None:
        self._is_pending = True

    def take(self) -> bool:
        if is_pending := self._is_pending:
            self._is_pending = False
        return is_pending


class Server(uvicorn.Server):
    """This server still listens while it drains, so that a load balancer can see `/ready` fail."""

    def __init__(self, service: Service, hangups: Hangups) -> None:
        settings = uvicorn.Config(
            create_app(service),
            http=Connection,
            h11_max_incomplete_event_size=MAX_HEADER_BYTES,
            ws="none",
            backlog=_BACKLOG,
            timeout_graceful_shutdown=round(service.settings.timeout) + 1,  # A slow reader gets its answer.
            log_level="error",  # Any client could flood the log with warnings of bad requests.
            access_log=False,  # A URL can hold a user's text.
        )
        super().__init__(settings)
        self._service, self._hangups = service, hangups
        self._reloading: asyncio.Task[None] | None = None

    def serve_on(self, listener: socket.socket) -> None:
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # The kernel then drops a client that has stopped reading.
            milliseconds = min(int(1000 * max(self._service.settings.timeout, 1)), 2**31 - 1)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        warming = threading.Thread(target=self._warm_up, args=(listener.getsockname()[:2],))
        warming.start()
        try:
            self.run([listener])
        finally:
            warming.join()
        for model in self._service.models:
            if (failure := model.generator.runtime.failure) is not None:
                raise BlockdraftError(f"Decoding failed: {summarise(failure)}.")

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Start to drain at the first signal, and stop without waiting at the second."""
        if self._service.draining:
            self.should_exit = True
            for connection in tuple(self.server_state.connections):
                connection.loop.call_soon_threadsafe(connection.transport.abort)
        self._service.draining = True

    async def on_tick(self, counter: int) -> bool:
        service, is_free = self._service, self._reloading is None or self._reloading.done()
        if is_free and service.state in ("ready", "failed") and self._hangups.take():
            self._reloading = asyncio.create_task(self._reload())
        return await super().on_tick(counter) or (service.draining and not service.requests)

    async def _reload(self) -> None:
        for line in await self._service.reload():
            logger.warning("%s", line)

    def _warm_up(self, address: tuple[str, int]) -> None:
        try:
            self._service.warm_up()
        except BlockdraftError:
            self.should_exit = True
            return
        for model in self._service.models:
            advice = model.generator.bundle.manifest.search.advice
            if advice and not (model.options.uses_beams or model.options.samples):
                logger.info("%s: %s", model.name, advice)
        (host, port), names = address, ", ".join(model.name for model in self._service.models)
        logger.info("Serving %s at http://%s:%d", names, f"[{host}]" if ":" in host else host, port)


def listen(host: str, port: int) -> socket.socket:
    with suppress(ImportError, ValueError, OSError):  # The usual 1,024 files are fewer than the connections.
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(4 * MAX_CONNECTIONS, hard)), hard))
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=_BACKLOG
        )
    except OSError as error:
        raise BlockdraftError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --host or --port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit this.
    return listener
