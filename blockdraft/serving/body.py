"""Read a request's body, and refuse it as soon as it is known to be too large."""

import asyncio
import zlib
from collections.abc import AsyncGenerator

from starlette.requests import Request

from blockdraft.serving.errors import ApiError
from blockdraft.serving.settings import Settings

_BODY_SECONDS = 30  # A request holds its place in the queue while its body arrives.


def declared_size(request: Request) -> int | None:
    declared = request.headers.get("content-length", "")
    return int(declared) if declared.isdecimal() else None


async def pieces(
    request: Request, max_bytes: int, too_large: ApiError, seconds: float
) -> AsyncGenerator[bytes, None]:
    """Yield the body as it arrives, which it must within so many seconds."""
    if (declared_size(request) or 0) > max_bytes:
        raise too_large
    stream, size, deadline = request.stream(), 0, asyncio.get_running_loop().time() + seconds
    while True:
        try:
            async with asyncio.timeout_at(deadline):
                piece = await anext(stream, b"")
        except TimeoutError as error:
            raise ApiError(408, f"The body did not arrive within {seconds:g} s. Send it again.") from error
        if (size := size + len(piece)) > max_bytes:
            raise too_large
        if not piece:
            return
        yield piece


async def read_body(request: Request, settings: Settings) -> bytes:
    body, seconds = bytearray(), min(_BODY_SECONDS, settings.timeout)
    async for piece in pieces(request, settings.max_body_bytes, _too_large(settings), seconds):
        body += piece
    is_compressed = request.headers.get("content-encoding", "").lower() in ("gzip", "deflate")
    return _decompressed(bytes(body), settings) if is_compressed else bytes(body)


def _decompressed(body: bytes, settings: Settings) -> bytes:
    """Unpack the body, but never more of it than the limit allows."""
    stream = zlib.decompressobj(zlib.MAX_WBITS + 32)  # This accepts the header of gzip or of zlib.
    refusal = ApiError(
        400, "The body is not one whole stream of its `Content-Encoding`. Send it uncompressed."
    )
    try:
        body = stream.decompress(body, settings.max_body_bytes + 1)
    except zlib.error as error:
        raise refusal from error
    if len(body) > settings.max_body_bytes:
        raise _too_large(settings)
    if stream.unused_data or not stream.eof:
        raise refusal
    return body


def _too_large(settings: Settings) -> ApiError:
    cause = f"The body is over the limit of {settings.max_body_bytes:,} bytes"
    return ApiError(413, f"{cause}. Send several requests.")
