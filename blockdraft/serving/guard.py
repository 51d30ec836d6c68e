"""What is refused before any route: a header that is too large, and a request from a foreign web page.

A page can reach a local server in two ways. It can post to it, and the browser then sends its `Origin`. Or
it can point its own domain at the server's address, and the browser then sends that domain as the `Host`.
"""

import ipaddress
import socket
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from blockdraft.serving.errors import ApiError
from blockdraft.serving.settings import MAX_HEADER_BYTES, Settings

LARGE_HEADER = (
    f"The URL and the headers are over the limit of {MAX_HEADER_BYTES:,} bytes. Send text in the body."
)

# Nobody can register a name that has no dot, or that ends in one of these.
_PRIVATE_ENDINGS = (".localhost", ".local", ".internal", ".home.arpa", ".svc")


class Guard:
    def __init__(
        self, app: ASGIApp, settings: Settings, refusal: Callable[[Request, ApiError], Response]
    ) -> None:
        self._app, self._refusal, self._origins = app, refusal, settings.origins
        own = (socket.gethostname(), *settings.allow_host, *self._origins)
        self._hosts = {_host_of(name.rpartition("://")[2]) for name in own if name != "*"}
        self._allows_any_host = "*" in settings.allow_host

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (error := self._fault(request := Request(scope))):
            return await self._refusal(request, error)(scope, receive, send)
        return await self._app(scope, receive, send)

    def _fault(self, request: Request) -> ApiError | None:
        scope, headers = request.scope, request.headers
        size = len(scope["path"]) + len(scope["query_string"])
        if size + sum(len(name) + len(value) + 4 for name, value in scope["headers"]) > MAX_HEADER_BYTES:
            return ApiError(431, LARGE_HEADER)
        host = headers.get("host", "localhost")
        if not (self._allows_any_host or self._is_own(_host_of(host))):
            cause = f"This server does not answer to the name {host[:100]!r}"
            return ApiError(403, f"{cause}. If that is its name, start it with --allow-host.")
        origin = headers.get("origin", "").lower()
        # A proxy may change the host, but then the browser still says whether the page is ours.
        is_ours = origin.partition("://")[2] == host.lower() or headers.get("sec-fetch-site") == "same-origin"
        if origin and not is_ours and self._origins.isdisjoint((origin, "*")):
            cause = f"This server does not answer pages of {origin[:100]!r}"
            return ApiError(403, f"{cause}. If it should, start it with --allow-origin.")
        return None

    def _is_own(self, host: str | None) -> bool:
        with suppress(ValueError):
            return ipaddress.ip_address(host or "") is not None
        return host is not None and (
            host in self._hosts or "." not in host or host.endswith(_PRIVATE_ENDINGS)
        )


def _host_of(address: str) -> str | None:
    """Return the name in lower case and without its port, or None if it is malformed."""
    with suppress(ValueError):
        return None if "@" in address else urlsplit(f"//{address}").hostname
    return None
