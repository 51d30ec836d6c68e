"""Loading a bundle's programs into the kernels."""

import logging
import mmap
import os
from functools import cached_property
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import Graphs
from blockdraft.bundle.program import Program, Programs, Weight
from blockdraft.errors import BundleError, EngineError, summarise

if TYPE_CHECKING:
    from blockdraft.engines.native._kernels import Pool
    from blockdraft.engines.native._kernels import Program as Kernels

logger = logging.getLogger(__name__)

ISA_VARIABLE = "BLOCKDRAFT_ISA"


class NativeGraph:
    """It holds no state between runs, so any number of threads may run it, each on rows of its own."""

    def __init__(self, program: Program, weights: mmap.mmap, pool: "Pool") -> None:
        from blockdraft.engines.native._kernels import Row as Cache

        self.inputs, self.outputs, self.new_cache = program.inputs, program.outputs, Cache
        self.instruction_set = instruction_set()
        self._operations, self._weights, self._pool = program.operations, weights, pool
        self.program = self._build(quantises=False)

    @cached_property
    def quantised(self) -> "Kernels":
        """Return the same program with INT8 weights, which are packed on first use."""
        return self._build(quantises=True)

    def _build(self, *, quantises: bool) -> "Kernels":
        from blockdraft.engines.native._kernels import Program as Kernels

        program = Kernels(self._pool, self.instruction_set, quantises)
        for operation in self._operations:
            arguments = {
                name: np.ndarray(value.shape, value.dtype, self._weights, value.offset, value.strides)
                if isinstance(value, Weight)
                else value
                for name, value in operation.arguments.items()
            }
            getattr(program, operation.kind)(**arguments)
            if "weight" in arguments:  # it has been packed, and would count as resident twice
                self._weights.madvise(mmap.MADV_DONTNEED)
        return program


def new_pool(threads: int) -> "Pool | None":
    """Return a pool of threads, or warn and return None if the kernels are not installed."""
    try:
        from blockdraft.engines.native._kernels import Pool
    except ImportError as error:
        logger.warning(
            "Decoding on ONNX Runtime, which is slower, since the fused CPU engine cannot be loaded (%s). To "
            "build it, install a C++20 compiler and Python's headers, and then Blockdraft again. "
            "--backend onnxruntime silences this.",
            summarise(error),
        )
        return None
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
        with bundle.verified(graphs.weights).open("rb") as stream:
            weights = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        programs = msgspec.json.decode(path.read_bytes(), type=Programs)
        # The decoder goes first, since the largest matrix is its own, and is in memory twice as it is packed.
        decoder = NativeGraph(programs.decoder, weights, pool)
        return [NativeGraph(programs.encoder, weights, pool), decoder]
    except MemoryError as error:
        raise EngineError(
            f"There is too little memory to load {bundle.folder}. Try --precision int8."
        ) from error
    except (ValueError, TypeError, OverflowError, msgspec.DecodeError) as error:
        raise BundleError(
            f"{path} is not a program that this Blockdraft can run: {summarise(error)}. Export the bundle "
            "again, or use --backend onnxruntime."
        ) from error
