"""A thin layer over `onnx.helper`: named nodes, and weights streamed to one file that graphs share."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Literal

import numpy as np
import onnx
import xxhash
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from blockdraft.bundle.contract import INPUT_AXES, Tensor
from blockdraft.bundle.manifest import GPU_INT8, Tuning
from blockdraft.bundle.program import Program, Weight
from blockdraft.errors import CheckpointError
from blockdraft.export.graphs.fusion import Fusion, stored_as

CACHE = "cache"  # stands for every KV cache in `Tuning.fp32_sites`
INPUT_PEAK, OUTPUT_PEAK = "/input", "/output"  # after a site's name
CONTRIB = "com.microsoft"  # ONNX Runtime's own operators
OPSET = 24  # the first with TensorScatter, and the last that TensorRT 11 parses
_IR_VERSION = 11
_ALIGNMENT = 256
_FP16_LIMIT = float(np.finfo(np.float16).max)
# These only move values, so FP16 stays FP16. Any other node gets FP32, unless all that it takes is FP16.
_MOVES = {"Gather", "GatherND", "Relu", "Reshape", "Slice", "Split", "TensorScatter", "Transpose"}
_PRODUCTS = {"Gemm", "MatMul"}

Shape = Sequence[int | str]


@dataclass(frozen=True)
class Numerics:
    precision: str = "fp32"
    tuning: Tuning = field(default_factory=Tuning)
    # For calibration, a graph outputs the peaks of every site, or gives each an input that turns INT8 on.
    instrument: Literal["ranges", "switches"] | None = None


class WeightFile:
    """A file that stores each distinct array once, which is what keeps tied embeddings tied."""

    def __init__(self, stream: BinaryIO, numerics: Numerics) -> None:
        self.numerics = numerics  # Every graph that uses this file shares them.
        self._stream = stream
        self._offsets: dict[bytes, int] = {}

    def add(self, weight: NDArray[Any]) -> int:
        content = np.ascontiguousarray(weight).data.cast("B")
        digest = xxhash.xxh3_128_digest(content)
        if digest not in self._offsets:
            self._stream.write(bytes(-self._stream.tell() % _ALIGNMENT))
            self._offsets[digest] = self._stream.tell()
            self._stream.write(content)
        return self._offsets[digest]


class Graph:
    """Values are passed around by name. Generated names start with `scope`, so profiles can be read."""

    def __init__(self, name: str, weights: WeightFile) -> None:
        self.scope = name
        numerics = weights.numerics
        self.precision, self.tuning = numerics.precision, numerics.tuning
        self.instrument = numerics.instrument
        self.mixed = self.precision in ("fp16", GPU_INT8) and not self.instrument  # Its products are FP16.
        self.is_int8 = self.precision in ("int8", GPU_INT8)
        half_cache = self.mixed and CACHE not in self.tuning.fp32_sites
        self.cache_type = TensorProto.FLOAT16 if half_cache else TensorProto.FLOAT
        self.quantised: dict[str, tuple[str, str]] = {}  # a value's levels and scales, made only once
        self.fusion = Fusion()
        self.stored: dict[str, Weight] = {}  # where each weight lies
        self._halves: set[str] = set()  # the values that are FP16
        self._casts: dict[str, str] = {}
        self._graph = onnx.GraphProto(name=name)
        self._tensors: dict[str, Tensor] = {}
        self._weights = weights
        self._uses: Counter[str] = Counter()
        self._initializers: dict[object, str] = {}

    def input(self, name: str, shape: Shape | None = None, element: int = TensorProto.INT64) -> str:
        shape = INPUT_AXES[name] if shape is None else shape
        if element == TensorProto.FLOAT16:
            self._halves.add(name)
        self._graph.input.append(self._declare(name, shape, element))
        return name

    def has_axis(self, name: str) -> bool:
        return any(name in tensor.shape for tensor in self._tensors.values())

    def output(self, name: str, shape: Shape, element: int = TensorProto.FLOAT) -> str:
        """Declare an output. The node that computes it must write to this name."""
        self._graph.output.append(self._declare(name, shape, element))
        return name

    def op(self, kind: str, *inputs: str, into: str | None = None, **attributes: Any) -> str:
        return self.multi_op(kind, inputs, [into or self._name(kind)], **attributes)[0]

    def multi_op(self, kind: str, inputs: Sequence[str], outputs: list[str], **attributes: Any) -> list[str]:
        if (kind in _MOVES and inputs[0] in self._halves) or (
            kind in _PRODUCTS and self._halves.issuperset(inputs)
        ):
            self._halves.update(outputs)
        elif kind not in ("Cast", "Shape"):
            inputs = [self.fp32(value) for value in inputs]
        self._graph.node.append(helper.make_node(kind, inputs, outputs, name=outputs[0], **attributes))
        return outputs

    def half(self, value: str) -> str:
        """Return `value` for a matrix product, which takes FP16 if the graph is of mixed precision."""
        if self.mixed and value not in self._halves:
            self._halves.add(value := self._cast(value, TensorProto.FLOAT16))
        return value

    def cached(self, value: str) -> str:
        """Return `value` in the type of the KV cache."""
        return self.half(value) if self.cache_type == TensorProto.FLOAT16 else self.fp32(value)

    def fp32(self, value: str) -> str:
        return self._cast(value, TensorProto.FLOAT) if value in self._halves else value

    def _cast(self, value: str, element: int) -> str:
        if value not in self._casts:
            self._casts[value] = self.fusion.defer(self.op("Cast", value, to=element), value)
        return self._casts[value]

    def watch(self, site: str, taken: str, given: str) -> None:
        """Output the peaks of a site's input and output, if the graph records ranges."""
        if self.instrument != "ranges":
            return
        for name, value in ((INPUT_PEAK, taken), (OUTPUT_PEAK, given)):
            self.op("ReduceMax", self.op("Abs", value), keepdims=0, into=self.output(site + name, []))

    def split(self, value: str, parts: int, axis: int) -> list[str]:
        outputs = [self._name("Split") for _ in range(parts)]
        return self.multi_op("Split", [value], outputs, axis=axis, num_outputs=parts)

    def unsqueeze(self, value: str, *axes: int) -> str:
        return self.op("Unsqueeze", value, self.ints(list(axes)))

    def arange(self, value: str, axis: int) -> str:
        """Return the indices along one axis of `value`."""
        size = self.op("Gather", self.op("Shape", value), self.ints(axis))
        return self.op("Range", self.ints(0), size, self.ints(1))

    def last_axis(self, value: str) -> str:
        """Return the size of the last axis of `value`, [1]."""
        return self.op("Shape", value, start=-1)

    def ints(self, value: int | list[int]) -> str:
        return self.constant(np.array(value, np.int64))

    def real(self, value: float) -> str:
        return self.constant(np.array(value, np.float32))

    def constant(self, value: np.ndarray) -> str:
        key = (value.dtype, value.shape, value.tobytes())
        if key not in self._initializers:
            self._initializers[key] = self._name("constant")
            self._graph.initializer.append(numpy_helper.from_array(value, self._initializers[key]))
        return self._initializers[key]

    def weight(self, values: NDArray[Any], *, half: bool = False) -> str:
        if half and max(values.max(), -values.min()) > _FP16_LIMIT:
            raise CheckpointError(f"A weight of {self.scope} is too large for FP16. Use --precision fp32.")
        weight = values.astype(np.float16) if half else values
        offset = self._weights.add(weight)
        key = (offset, weight.shape, weight.dtype)
        if key not in self._initializers:
            self._initializers[key] = self._name("weight")
            tensor = self._graph.initializer.add(
                name=self._initializers[key],
                data_type=helper.np_dtype_to_tensor_dtype(weight.dtype),
                dims=weight.shape,
                data_location=TensorProto.EXTERNAL,
            )
            tensor.external_data.add(key="offset", value=str(offset))
            tensor.external_data.add(key="length", value=str(weight.nbytes))
            self.stored[tensor.name] = stored_as(weight, offset)
            if half:
                self._halves.add(tensor.name)
        return self._initializers[key]

    def store(self, values: NDArray[Any] | None) -> Weight | None:
        """Store an array for a fused operation, and return where it lies."""
        return None if values is None else stored_as(values, self._weights.add(values))

    def program(self) -> Program:
        def described(values: Iterable[onnx.ValueInfoProto]) -> dict[str, Tensor]:
            return {value.name: self._tensors[value.name] for value in values}

        return Program(described(self._graph.input), described(self._graph.output), self.fusion.operations())

    def serialise(self, weights_name: str) -> bytes:
        domains = {"": OPSET} | {node.domain: 1 for node in self._graph.node if node.domain}
        model = helper.make_model(
            self._graph,
            opset_imports=[helper.make_opsetid(*domain) for domain in domains.items()],
            ir_version=_IR_VERSION,
            producer_name="blockdraft",
        )
        for tensor in model.graph.initializer:
            if tensor.data_location == TensorProto.EXTERNAL:
                tensor.external_data.add(key="location", value=weights_name)
        return bytes(model.SerializeToString())

    def _declare(self, name: str, shape: Shape, element: int) -> onnx.ValueInfoProto:
        self._tensors[name] = Tensor(tuple(shape), helper.tensor_dtype_to_np_dtype(element).name)
        return helper.make_tensor_value_info(name, element, shape)

    def _name(self, kind: str) -> str:
        stem = f"{self.scope}/{kind}"
        self._uses[stem] += 1
        return f"{stem}.{self._uses[stem]}"
