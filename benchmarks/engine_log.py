"""What the real TensorRT-RTX builder makes of a verifier's decoder, read from its log. It needs no GPU."""

import math
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from blockdraft.bundle.folder import Bundle
from blockdraft.engines.gpu.limits import Limits
from blockdraft.engines.tensorrt.build import BuildJob, profile_for
from blockdraft.engines.tensorrt.compile import compile_graph

_LAYER = re.compile(
    r"^Name: (\S+), LayerType: (\w+), Inputs: (.*), Constants: (.*), Outputs: (.*), Tactic", re.M
)
_TENSOR = re.compile(r"Name: (\S+), Dimensions: \[([-\d,]*)\].*?Datatype: (\w+)")
_ONLY_MOVES = re.compile(r"__myl_(Slic|Tran|Resh|Move)+_")
_NO_KERNEL = ("shape_call", "signal", "wait")
_BYTES = {"Float": 4, "Half": 2, "Int8": 1}

Tensors = dict[str, tuple[list[int], str]]  # the shape, with -1 for a dynamic axis, and the type


@dataclass(frozen=True)
class Layer:
    name: str
    kind: str
    inputs: Tensors
    constants: Tensors
    outputs: Tensors

    @property
    def moves_cache(self) -> bool:
        """It only changes the layout of a KV cache."""
        return bool(_ONLY_MOVES.match(self.name)) and any(
            re.match("self_|cross_", name) for name in self.inputs
        )

    def writes_axis(self, size: int) -> bool:
        return any(size in shape for shape, _ in self.outputs.values())

    @property
    def weight_bytes(self) -> int:
        """Of the matrices that it multiplies by. A lookup reads only a few rows of its table."""
        if self.kind == "kgen":
            return 0
        return sum(
            math.prod(shape) * _BYTES[kind] for shape, kind in self.constants.values() if len(shape) > 1
        )


def decoder_layers(bundle: Bundle, precision: str) -> list[Layer]:
    """Those that launch a kernel, at the default limits."""
    graph = bundle.folder / bundle.manifest.precisions[precision].decoder.name
    profile = profile_for(Limits.of(bundle.manifest).axes(bundle.manifest, "verifier"))
    with TemporaryDirectory() as folder:
        job = BuildJob("tensorrt-rtx", str(graph.resolve()), f"{folder}/engine", "", profile)
        command = [sys.executable, "-m", "benchmarks.engine_log", msgspec.json.encode(job)]
        done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    if done.returncode:
        raise SystemExit(f"The builder failed: {done.stderr[-500:]}")
    found = _LAYER.findall(done.stdout + done.stderr)
    return [
        Layer(name, kind, *map(_tensors, lists)) for name, kind, *lists in found if kind not in _NO_KERNEL
    ]


def _tensors(listed: str) -> Tensors:
    return {
        name: ([int(size) for size in sizes.split(",") if size], kind)
        for name, sizes, kind in _TENSOR.findall(listed)
    }


if __name__ == "__main__":
    compile_graph(msgspec.json.decode(sys.argv[1], type=BuildJob), verbose=True)
