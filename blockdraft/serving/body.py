"""Reading a request's body, and refusing it as soon as it is known to be too large."""

from contextlib import suppress

import ijson
from starlette.requests import Request

from blockdraft.serving.protocol import ApiError
from blockdraft.serving.settings import Settings


async def read_body(request: Request, settings: Settings) -> bytes:
    declared = request.headers.get("content-length", "")
    size = int(declared) if declared.isdecimal() else None
    _require_size(size or 0, settings)
    body, prompts = bytearray(), ijson.sendable_list()
    counter = None
    try:
        async for piece in request.stream():
            body += piece
            _require_size(len(body), settings)
            if piece and len(body) != size:  # more is to come
                counter = counter or ijson.items_coro(prompts, "prompt.item")
                with suppress(ijson.JSONError, StopIteration, ValueError):  # reported after the last piece
                    counter.send(piece)
                require_inputs(len(prompts), settings)
    finally:
        if counter is not None:
            with suppress(ijson.JSONError, ValueError):
                counter.close()
    return bytes(body)


def require_inputs(count: int, settings: Settings) -> None:
    if count > settings.max_inputs:
        raise ApiError(
            400, f"`prompt` has more than {settings.max_inputs} inputs. Send several requests.", "prompt"
        )


def _require_size(size: int, settings: Settings) -> None:
    if size > settings.max_body_bytes:
        raise ApiError(
            413, f"The body is over the limit of {settings.max_body_bytes:,} bytes. Send several requests."
        )
