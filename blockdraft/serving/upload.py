"""Read a multipart form with one file, which goes to a temporary file that has no name."""

import logging
from collections.abc import AsyncGenerator
from contextlib import ExitStack
from typing import Any, BinaryIO

from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from blockdraft.options import MAX_PREFIX
from blockdraft.serving.body import declared_size, pieces
from blockdraft.serving.errors import ApiError
from blockdraft.serving.fields import MAX_FORM_FIELDS, grouped, typed
from blockdraft.serving.service import Service

# It logs each malformed form and quotes it, so any client could flood the log.
logging.getLogger("python_multipart").setLevel(logging.ERROR)

_REMEDY = "Send multipart/form-data with the recording as `file`, as `curl -F file=@talk.mp3` does"


class _Parser(MultiPartParser):
    """Starlette's own would accept a form that is cut short, and leave its file open."""

    has_ended = False

    def on_end(self) -> None:
        self.has_ended = True


async def read_upload(request: Request, service: Service, held: ExitStack) -> tuple[BinaryIO, dict[str, Any]]:
    """Return the file and the fields that are not blank. The file lasts until `held` is closed."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ApiError(415, f"The body is not a multipart form. {_REMEDY}.")
    most = service.settings.max_upload_bytes
    remedy = "Compress or split the recording, or raise the server's --max-upload-bytes"
    too_large = ApiError(413, f"The upload is over the limit of {most:,} bytes. {remedy}.", "file")
    if (size := declared_size(request) or most) > most:
        raise too_large
    held.enter_context(service.upload_room(size))

    async def whole_body() -> AsyncGenerator[bytes, None]:
        async for piece in pieces(request, size, too_large, service.settings.timeout):
            yield piece
        if not parser.has_ended:
            raise MultiPartException("It ends before its last boundary.")

    limits = {"max_files": 1, "max_fields": MAX_FORM_FIELDS, "max_part_size": 4 * MAX_PREFIX}
    parser = _Parser(request.headers, whole_body(), **limits)
    try:
        parts = (await parser.parse()).multi_items()
    except MultiPartException as error:
        raise ApiError(400, f"The form cannot be read. {error.message} {_REMEDY}.") from error
    except OSError as error:
        raise ApiError(503, f"The server cannot store the upload: {error.strerror}. Try again.") from error
    files = {name: held.enter_context(part.file) for name, part in parts if isinstance(part, UploadFile)}
    if "file" not in files:
        raise ApiError(400, f"The form has no `file`. {_REMEDY}.", "file")
    texts = ((name.removesuffix("[]"), part) for name, part in parts if isinstance(part, str) and part)
    return files["file"], typed(grouped(texts))
