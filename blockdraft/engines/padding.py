"""The padded inputs of the ONNX graphs, which ONNX Runtime and TensorRT both run."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockdraft.bundle import contract, formats
from blockdraft.engines.base import Arrays, Blocks, Graph
from blockdraft.engines.rows import Row


def padded(rows: list[list[int]], width: int | None = None) -> NDArray[np.int64]:
    width = width or max(map(len, rows))
    return np.array([_repeat_last(row, width) for row in rows], np.int64)


def source_inputs(graph: Graph, rows: Sequence[Row], width: int | None = None) -> dict[str, NDArray[Any]]:
    """Return the sources' ids and lengths, as far as this graph takes them."""
    inputs = {}
    if contract.SOURCE_IDS in graph.inputs:
        inputs[contract.SOURCE_IDS] = padded([row.source.ids for row in rows], width)
    if contract.SOURCE_LENGTHS in graph.inputs:
        inputs[contract.SOURCE_LENGTHS] = np.array([row.source.length for row in rows], np.int64)
    return inputs


def block_inputs(decoder: Graph, blocks: Blocks, width: int) -> dict[str, NDArray[Any]]:
    inputs = {contract.TOKENS: padded(blocks.tokens, width)}
    if contract.CACHE_POSITIONS in decoder.inputs:
        inputs[contract.CACHE_POSITIONS] = np.array(blocks.starts, np.int64)
    return inputs | formats.retired_inputs(decoder.inputs, len(blocks.rows), width)


def tree_inputs(paths: list[list[int]], slots: int, outputs: Arrays) -> dict[str, NDArray[Any]]:
    """Return the verifier's positions and mask, and the inputs whose shapes say what `outputs` wants."""
    rows, width, candidates = outputs[contract.BEST_IDS].shape
    flat = [path for own in paths for path in _repeat_last(own, width)]
    packed = np.frombuffer(b"".join([path.to_bytes(-(-slots // 8), "little") for path in flat]), np.uint8)
    mask = np.unpackbits(packed.reshape(rows, width, -1), 2, slots, "little").view(np.bool_)
    logits = outputs[contract.LOGITS].shape[-1] if contract.LOGITS in outputs else 0
    return {
        contract.POSITION_IDS: np.array([path.bit_count() - 1 for path in flat]).reshape(rows, width),
        contract.ATTENTION_MASK: mask,
        contract.TOP_K: np.zeros(candidates, np.int64),
        contract.ALL_LOGITS: np.zeros(logits, np.int64),
        contract.NAMED_IDS: np.empty((rows, width, 0), np.int64),
    }


def cache_axes(decoder: Graph, length: str) -> dict[str, int]:
    """Return the decoder's KV inputs that have the axis `length`, and that axis's index in each."""
    return {
        name: tensor.shape.index(length)
        for name, tensor in decoder.inputs.items()
        if len(tensor.shape) == 4 and length in tensor.shape
    }


def _repeat_last(items: list[int], width: int) -> list[int]:
    """The last item is always a valid id, index or path, so it serves as padding."""
    return items + items[-1:] * (width - len(items))
