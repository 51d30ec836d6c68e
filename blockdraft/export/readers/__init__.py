"""Readers that map a loaded `transformers` model onto the neutral network, by `model_type`."""

from collections.abc import Callable
from typing import Any

from blockdraft.export.readers import bart, t5, whisper
from blockdraft.export.spec import Network

READERS: dict[str, Callable[[Any], Network]] = {
    "bart": bart.read_bart,
    "m2m_100": bart.read_m2m100,
    "marian": bart.read_marian,
    "mbart": bart.read_mbart,
    "mt5": t5.read_t5,
    "pegasus": bart.read_pegasus,
    "t5": t5.read_t5,
    "umt5": t5.read_t5,
    "whisper": whisper.read_whisper,
}
