"""TensorRT's messages. Its own logger would print them to standard output, among the results."""

import logging
import os
import tempfile
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

LINE_FORMAT = "%(levelname)s: %(message)s"
_ERROR = "ERROR: "
_LEVELS = {"INTERNAL_ERROR": logging.ERROR, "ERROR": logging.ERROR, "WARNING": logging.WARNING}
_KEPT_LINES = 100_000  # A server may run for months.
_QUOTED_ERRORS, _QUOTED_CHARACTERS = 3, 500

_lines = deque[str](maxlen=_KEPT_LINES)
_unreported = deque[str](maxlen=_QUOTED_ERRORS)


def trt_logger(trt: Any) -> Any:
    """TensorRT keeps using the first logger that it is given, so there is one, and it is never freed."""
    return _instance_of(trt.ILogger)


@cache
def _instance_of(interface: Any) -> Any:
    class Logger(interface):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            level = _LEVELS.get(severity.name, logging.DEBUG)
            if level == logging.ERROR:  # It is made one line, so that it can be found in a log.
                _unreported.append(message := " ".join(message.split()))
            _lines.append(f"{logging.getLevelName(level)}: {message}\n")
            logger.log(level, "%s", message)

    return Logger()


def runtime_errors() -> str:
    """Quote the errors since the last call, and say where this process's log has been written."""
    words = _quoted(list(_unreported))
    _unreported.clear()
    with suppress(OSError):
        (path := _log_file(os.getpid())).write_text("".join(list(_lines)), "utf-8")
        return f"{words} (the whole log is {path})"
    return words


def build_errors(log: str) -> str:
    """Quote a builder's errors. After a crash there may be none, and then its last line says most."""
    lines = log.strip().splitlines()
    return _quoted([line.removeprefix(_ERROR) for line in lines if line.startswith(_ERROR)] or lines[-1:])


def _quoted(errors: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(errors))[:_QUOTED_ERRORS]
    return " ".join(f'"{error[:_QUOTED_CHARACTERS]}"' for error in distinct) or "it gave no reason"


@cache
def _log_file(process: int) -> Path:
    descriptor, name = tempfile.mkstemp(prefix=f"blockdraft-tensorrt-{process}-", suffix=".log")
    os.close(descriptor)
    return Path(name)
