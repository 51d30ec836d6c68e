"""Read a request's body, and refuse it as soon as it is known to be too large."""

import asyncio
import zlib

from starlette.requests import Request

from blockdraft.serving.errors import ApiError
from blockdraft.serving.settings import Settings

_BODY_SECONDS = 30  # A request holds its place in the queue while its body arrives.


async def read_body(request: Request, settings: Settings) -> bytes:
    declared, body = request.headers.get("content-length", ""), bytearray()
    _require_size(int(declared) if declared.isdecimal() else 0, settings)
    try:
        async with asyncio.timeout(seconds := min(_BODY_SECONDS, settings.timeout)):
            async for piece in request.stream():
                body += piece
                _require_size(len(body), settings)
    except TimeoutError as error:
        raise ApiError(408, f"The body did not arrive within {seconds:g} s. Send it again.") from error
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
    _require_size(len(body), settings)
    if stream.unused_data or not stream.eof:
        raise refusal
    return body


def _require_size(size: int, settings: Settings) -> None:
    if size > settings.max_body_bytes:
        raise ApiError(
            413, f"The body is over the limit of {settings.max_body_bytes:,} bytes. Send several requests."
        )
