"""What the real TensorRT-RTX builder makes of a verifier's decoder, read from its log. It needs no GPU."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from blockdraft.bundle.folder import Bundle
from blockdraft.engines.gpu.limits import Limits
from blockdraft.engines.tensorrt.build import BuildJob, compile_in_child, profile_for

_LAYER = re.compile(
    r"^(?:DEBUG: )?Name: (\S+), LayerType: (\w+), Inputs: (.*), Constants: (.*), Outputs: (.*), Tactic", re.M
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


def decoder_layers(bundle: Bundle, precision: str, form: str = "full") -> list[Layer]:
    """Those that launch a kernel, at the default limits."""
    graph = bundle.folder / bundle.manifest.precisions[precision].decoder.name
    profile = profile_for(Limits.of(bundle.manifest).axes(bundle.manifest, "verifier"))
    with TemporaryDirectory() as folder:
        log = Path(folder, "log")
        job = BuildJob(
            "tensorrt-rtx", str(graph), f"{folder}/engine", "", profile, str(log), form, logs_layers=True
        )
        compile_in_child(job)
        found = _LAYER.findall(log.read_text())
    return [
        Layer(name, kind, *map(_tensors, lists)) for name, kind, *lists in found if kind not in _NO_KERNEL
    ]


def _tensors(listed: str) -> Tensors:
    return {
        name: ([int(size) for size in sizes.split(",") if size], kind)
        for name, sizes, kind in _TENSOR.findall(listed)
    }
