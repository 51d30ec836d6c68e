"""A line of JSON for each request. A slow disk or an unread pipe must never hold up the server."""

import logging
import os
import threading
from contextlib import suppress
from queue import Full, Queue

import msgspec

from blockdraft.serving.errors import CLIENT_LEFT

logger = logging.getLogger(__name__)

_MAX_WAITING = 10_000  # Beyond so many unwritten lines, new ones are dropped.


class Entry(msgspec.Struct, kw_only=True):
    """No field may ever hold text that a client has sent."""

    time: str
    id: str
    protocol: str
    model: str | None = None
    status: int = CLIENT_LEFT  # This stands unless the client stays for an answer.
    inputs: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    audio_seconds: float | None = None
    queue_seconds: float | None = None
    first_token_seconds: float | None = None
    seconds: float = 0.0
    warnings: dict[str, int] = {}  # This counts each kind.


class RequestLog:
    def __init__(self, path: str) -> None:
        """`path` is - for standard output. A file is only appended to."""
        self._path, self._waiting = path, Queue[Entry | None](_MAX_WAITING)
        self._append(b"")  # A path that cannot be written is refused at the start.
        self._writer = threading.Thread(target=self._run, name="blockdraft-log", daemon=True)
        self._writer.start()

    def write(self, entry: Entry | None) -> None:
        with suppress(Full):
            self._waiting.put_nowait(entry)

    def close(self) -> None:
        self.write(None)
        self._writer.join(2)

    def _run(self) -> None:
        has_failed = False
        for entry in iter(self._waiting.get, None):
            try:
                self._append(msgspec.json.encode(entry) + b"\n")
                has_failed = False
            except OSError as error:
                if not has_failed:
                    logger.warning("Cannot write %s: %s. Its lines are dropped.", self._path, error.strerror)
                has_failed = True

    def _append(self, line: bytes) -> None:
        """The file is opened for each line, so that it can be rotated, and replicas can share it."""
        with open(os.dup(1) if self._path == "-" else self._path, "ab", buffering=0) as stream:  # noqa: PTH123
            stream.write(line)
