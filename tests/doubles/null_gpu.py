"""A GPU that does nothing, so that a step's time is Python's alone. Every output stays zero."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from statistics import median
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from msgspec import structs

from blockdraft import Generator, Options
from blockdraft.bundle.folder import Bundle
from blockdraft.engines.tensorrt.build import build_engines
from blockdraft.runtime.drafting.base import Proposer
from blockdraft.runtime.drafting.draft import Draft
from tests.backends import simulated
from tests.doubles import tensorrt
from tests.doubles.cuda import CudaRuntime, Machine

DRAFT_LEN = 8
_ROUNDS = 30


class _NullCuda(SimpleNamespace):
    def __init__(self, machine: Machine) -> None:
        names = {name: member for name, member in vars(CudaRuntime).items() if name.startswith("cuda")}
        super().__init__(**names | {name: _succeed for name in names if hasattr(names[name], "__code__")})
        self.cudaGetDeviceProperties = CudaRuntime(machine).cudaGetDeviceProperties
        self.cudaSetDevice, self._thread = self._set_device, machine.thread
        self.cudaMallocHost, self._pinned = self._allocate, []

    def _set_device(self, index: int) -> tuple[int]:
        self._thread.device = index  # TensorRT's double checks this.
        return (0,)

    def _allocate(self, size: int) -> tuple[int, int]:
        self._pinned.append(np.zeros(size, np.uint8))
        return 0, self._pinned[-1].ctypes.data


class _Zeros(Proposer):
    """For a bundle without a drafter."""

    def draft(self, batch: list, limits: list[int], estimates: list) -> list[Draft]:
        return [Draft([0] * limit, [0.9] * limit) for limit in limits]


def _succeed(*arguments: object) -> tuple[int, int]:
    return 0, 256


@contextmanager
def _null_generator(bundle: Bundle, precision: str, engine_dir: str) -> Iterator[Generator]:
    with (
        simulated(machine := Machine()),
        patch.dict(sys.modules, {"cuda.bindings.runtime": _NullCuda(machine)}),
        patch.object(tensorrt.IExecutionContext, "execute_async_v3", _succeed),
        patch("blockdraft.engines.backends.check_probes"),
    ):
        settings = {"backend": "tensorrt", "precision": precision, "engine_dir": engine_dir}
        build_engines(bundle.folder, **settings)
        with Generator(bundle, **settings) as generator:
            yield generator


def step_times(bundle: Bundle, precision: str, engine_dir: str, text: str) -> tuple[float, float]:
    """Median seconds at batch 1: of a plain step, and of one whose 8 drafted tokens are all accepted.

    Token 0 repeats for ever, so the checkpoint's bans are lifted on both sides.
    """
    rules = structs.replace(bundle.manifest.rules, no_repeat_ngram=0, suppressed=(), min_new_tokens=0)
    bundle = Bundle(bundle.folder, structs.replace(bundle.manifest, rules=rules))
    plain = Options(raw=True, drafter="none", truncate=True, max_new_tokens=min(100, rules.max_new_tokens))
    drafted = replace(plain, drafter="model" if bundle.manifest.drafter else _Zeros(), block_size=DRAFT_LEN)
    times: tuple[list[float], list[float]] = [], []
    with _null_generator(bundle, precision, engine_dir) as generator:
        generator.runtime.loop.on_step = lambda rows: starts.append(time.perf_counter())
        for _ in range(_ROUNDS):
            for options, seconds in zip((plain, drafted), times, strict=True):
                starts: list[float] = []
                generator.generate(text, options)
                seconds += [end - start for start, end in pairwise(starts)]
    return median(times[0]), median(times[1])
