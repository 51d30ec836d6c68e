"""Run the routes on uvicorn."""

import logging
import socket
import threading
from types import FrameType

import uvicorn

from blockdraft.errors import BlockdraftError, summarise
from blockdraft.serving.app import create_app
from blockdraft.serving.connections import IdleConnections
from blockdraft.serving.service import Service

logger = logging.getLogger(__name__)


class Server(uvicorn.Server):
    """This server still listens while it drains, so that a load balancer can see `/ready` fail."""

    def __init__(self, service: Service) -> None:
        # There is no access log, since a URL can hold a user's text.
        settings = uvicorn.Config(
            create_app(service), log_level="warning", access_log=False, ws="none", timeout_graceful_shutdown=2
        )
        super().__init__(settings)
        self._service, self._idle = service, IdleConnections(service.settings.timeout)

    def serve_on(self, listener: socket.socket) -> None:
        warming = threading.Thread(target=self._warm_up, args=(listener.getsockname()[:2],))
        warming.start()
        try:
            self.run([listener])
        finally:
            warming.join()
        if (failure := self._service.generator.runtime.failure) is not None:
            raise BlockdraftError(f"Decoding failed: {summarise(failure)}.")

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Start to drain at the first signal, and stop without waiting at the second."""
        self.should_exit = self._service.draining
        self._service.draining = True

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:  # uvicorn ticks ten times a second.
            self._idle.close(self.server_state.connections)
        return await super().on_tick(counter) or (self._service.draining and not self._service.requests)

    def _warm_up(self, address: tuple[str, int]) -> None:
        try:
            self._service.warm_up()
        except BlockdraftError:
            self.should_exit = True
            return
        search, options = self._service.generator.bundle.manifest.search, self._service.settings.options
        if search and search.advice and not (options.uses_beams or options.samples):
            logger.info("%s", search.advice)
        host, port = address
        logger.info(
            "Serving %s at http://%s:%d", self._service.name, f"[{host}]" if ":" in host else host, port
        )


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        raise BlockdraftError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --host or --port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit this.
    return listener
