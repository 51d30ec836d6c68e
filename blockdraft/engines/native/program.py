"""Loading a bundle's programs into the kernels."""

import importlib
import logging
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import msgspec
import numpy as np

from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import Graphs
from blockdraft.bundle.program import Operation, Program, Programs, Weight
from blockdraft.engines.weights import WeightFile
from blockdraft.errors import BundleError, ClosedError, EngineError, summarise

if TYPE_CHECKING:
    from blockdraft.engines.native._kernels import Pool
    from blockdraft.engines.native._kernels import Program as Kernels

logger = logging.getLogger(__name__)

ISA_VARIABLE = "BLOCKDRAFT_ISA"
REFUSALS = (ValueError, TypeError, OverflowError, msgspec.DecodeError)  # A damaged program raises these.

_FORMAT_BYTES = {
    "fp32": 4,
    "bf16": 2,
    "fp16": 2,
    "int8": 1,
    "int4": 17 / 32,
}  # These are in the kernels' order.

Value = TypeVar("Value")


class NativeGraph:
    """It holds no state between runs, so any number of threads may run it, each on rows of its own."""

    def __init__(self, program: Program, weights: WeightFile, pool: "Pool") -> None:
        from blockdraft.engines.native._kernels import Row as Cache

        self.inputs, self.outputs, self.new_cache = program.inputs, program.outputs, Cache
        self.instruction_set, self.is_closed = instruction_set(), False
        self._operations, self._weights, self._pool = program.operations, weights, pool
        self.program = self._build(None)
        counts = dict(zip(_FORMAT_BYTES, self.program.weight_counts, strict=True))
        # A greedy pass reads this many weights, of which so many are integers, in so many bytes.
        self.weight_count, self.integer_count = sum(counts.values()), counts["int8"]
        self.weight_bytes = sum(count * _FORMAT_BYTES[name] for name, count in counts.items())
        self.has_int8_cache = any(each.arguments.get("in_int8") for each in program.operations)
        self.quantised: dict[int, Kernels] = {}  # The key is the bits of a weight.

    def in_bits(self, bits: int) -> "Kernels":
        """Return the same program with integer weights, which are packed on first use."""
        if bits not in self.quantised:
            try:
                self.quantised[bits] = self._build(bits)
            except BundleError:
                logger.warning("The bundle has changed on disk, which makes drafting slower. Load it again.")
                self.quantised[bits] = self.program
        return self.quantised[bits]

    def _build(self, bits: int | None) -> "Kernels":
        from blockdraft.engines.native._kernels import Program as Kernels

        program = Kernels(self._pool, self.instruction_set, bits)
        for operation in self._operations:
            if self.is_closed:
                raise ClosedError("The model was closed while its weights were being packed.")
            getattr(program, operation.kind)(**self._arguments(program, operation, bits))
        self._weights.require_unchanged()
        program.trim()
        return program

    def _arguments(self, program: "Kernels", operation: Operation, bits: int | None) -> dict[str, object]:
        """Read an operation's weights. The kernels pack or copy any large one that does not have to last."""
        given, lasting = dict(operation.arguments), {"table", "unquantised"}
        if bits and "unquantised" in given:
            given["weight"] = given.pop("unquantised")
            given.pop("scales", None)
        if operation.kind == "head" and "scales" not in given and (bits or not given.get("gives_probs")):
            lasting.add("weight")  # It scores its candidates again with this.
        arguments: dict[str, object] = dict(given)
        for name, value in given.items():
            if isinstance(value, Weight):
                arguments[name] = self._weights.array(value, lasting=name in lasting)
                if name in lasting and (snapshot := self._weights.snapshots.get(value.offset)):
                    program.maps(np.frombuffer(snapshot.mapping, np.uint8), snapshot.descriptor)
        return arguments


def call(kernels: Callable[..., Value], *arguments: object) -> Value:
    try:
        return kernels(*arguments)
    except (ValueError, MemoryError) as error:
        raise EngineError(
            f"The CPU engine failed: {summarise(error)}. If memory ran out, lower --batch-tokens."
        ) from error


def why_unavailable() -> str | None:
    """Return the reason that the fused engine cannot be used, and the remedy if there is one."""
    if sys.platform == "win32":
        return "The fused CPU engine does not run on Windows, except under WSL."
    try:
        importlib.import_module("blockdraft.engines.native._kernels")
    except ModuleNotFoundError:
        cause = "Blockdraft was installed without its fused CPU engine: no C++ compiler was found, or "
        cause += "BLOCKDRAFT_NO_ENGINE was set"
    except ImportError as error:
        cause = f"The fused CPU engine cannot be loaded: {summarise(error)}"
    else:
        return None
    return (
        f"{cause}. To build it, install a C++20 compiler and Python's headers, and then Blockdraft again "
        "with pip's --force-reinstall and --no-cache-dir."
    )


def new_pool(threads: int) -> "Pool | None":
    """Return a pool of threads, or warn and return None if the kernels are not installed."""
    if reason := why_unavailable():
        logger.warning(
            "Decoding on ONNX Runtime, which is slower. %s --backend onnxruntime silences this.", reason
        )
        return None
    from blockdraft.engines.native._kernels import Pool

    return Pool(threads)


def instruction_set() -> str:
    from blockdraft.engines.native._kernels import instruction_sets

    available = instruction_sets()
    if (chosen := os.environ.get(ISA_VARIABLE) or available[0]) not in available:
        raise EngineError(f"{ISA_VARIABLE} is {chosen!r}. Unset it, or choose from: {', '.join(available)}.")
    return chosen


def load_programs(bundle: Bundle, graphs: Graphs, pool: "Pool") -> list[NativeGraph]:
    """Return the encoder and the decoder."""
    assert graphs.programs is not None
    path = bundle.verified(graphs.programs)
    try:
        weights = WeightFile(bundle, graphs.weights)
        programs = msgspec.json.decode(path.read_bytes(), type=Programs)
        # The decoder goes first, since the largest matrix is its own, and is in memory twice as it is packed.
        decoder = NativeGraph(programs.decoder, weights, pool)
        return [NativeGraph(programs.encoder, weights, pool), decoder]
    except MemoryError as error:
        raise EngineError(
            f"There is too little memory to load {bundle.folder}. Try --precision int8."
        ) from error
    except REFUSALS as error:
        raise BundleError(
            f"{path} is not a program that this Blockdraft can run: {summarise(error)}. Export the bundle "
            "again, or use --backend onnxruntime."
        ) from error
