"""Loading a bundle's programs into the kernels."""

import importlib
import logging
import os
import sys
from functools import cached_property
from typing import TYPE_CHECKING

import msgspec

from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import Graphs
from blockdraft.bundle.program import Program, Programs, Weight
from blockdraft.engines.weights import WeightFile
from blockdraft.errors import BundleError, EngineError, summarise

if TYPE_CHECKING:
    from blockdraft.engines.native._kernels import Pool
    from blockdraft.engines.native._kernels import Program as Kernels

logger = logging.getLogger(__name__)

ISA_VARIABLE = "BLOCKDRAFT_ISA"
REFUSALS = (ValueError, TypeError, OverflowError, msgspec.DecodeError)  # A damaged program raises these.

_READ_IN_PLACE = ("table", "unquantised")  # The kernels pack or copy any other weight that is large.


class NativeGraph:
    """It holds no state between runs, so any number of threads may run it, each on rows of its own."""

    def __init__(self, program: Program, weights: WeightFile, pool: "Pool") -> None:
        from blockdraft.engines.native._kernels import Row as Cache

        self.inputs, self.outputs, self.new_cache = program.inputs, program.outputs, Cache
        self.instruction_set = instruction_set()
        self._operations, self._weights, self._pool = program.operations, weights, pool
        self.program = self._build(quantises=False)

    @cached_property
    def quantised(self) -> "Kernels":
        """Return the same program with INT8 weights, which are packed on first use."""
        try:
            return self._build(quantises=True)
        except BundleError:
            logger.warning("The bundle has changed on disk, which makes drafting slower. Load it again.")
            return self.program

    def _build(self, *, quantises: bool) -> "Kernels":
        from blockdraft.engines.native._kernels import Program as Kernels

        program = Kernels(self._pool, self.instruction_set, quantises)
        for operation in self._operations:
            # A head that is quantised here scores its candidates again with the weight that it was given.
            in_place = ("weight",) if quantises and operation.kind == "head" else _READ_IN_PLACE
            arguments = {
                name: self._weights.array(value, lasting=name in in_place)
                if isinstance(value, Weight)
                else value
                for name, value in operation.arguments.items()
            }
            getattr(program, operation.kind)(**arguments)
            if "weight" in arguments:
                self._weights.page_out()
        self._weights.require_unchanged()
        return program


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
