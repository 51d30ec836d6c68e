"""How close the FP16 graphs come to overflow.

The CPU computes much of an FP16 graph in FP32, which hides overflow. So here all of it is computed in FP32,
and the peak of every tensor that is FP16 in the graph is recorded.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from blockdraft.bundle.folder import Bundle
from blockdraft.export.precision.instrumented import Example, InstrumentedGraph

SAFE_PEAK = float(np.finfo(np.float16).max) / 2

_PEAK = "/peak"


@dataclass(frozen=True, order=True)
class Peak:
    value: float
    tensor: str

    @property
    def is_safe(self) -> bool:
        return self.value < SAFE_PEAK

    def __str__(self) -> str:
        return f"the highest FP16 value is {self.value:,.0f}, in {self.tensor} (safe under {SAFE_PEAK:,.0f})"


def highest_peak(bundle: Bundle, examples: Iterable[Example]) -> Peak:
    """Return the highest value that the verifier's graphs would hold in FP16 on these examples."""
    graphs, peaks = bundle.manifest.precisions["fp16"], []
    encoder, decoder = (_with_peaks(bundle.folder / file.name) for file in (graphs.encoder, graphs.decoder))
    for example in examples:
        encoded = encoder.run([example], {})
        peaks += [
            Peak(float(np.nan_to_num(value, nan=np.inf)), name.removesuffix(_PEAK))
            for name, value in (encoded | decoder.run([example], encoded)).items()
            if name.endswith(_PEAK)
        ]
    return max(peaks)


def _with_peaks(path: Path) -> InstrumentedGraph:
    model = onnx.shape_inference.infer_shapes(onnx.load(path, load_external_data=False))
    graph, halves, nodes = model.graph, set(), []
    for value in [*graph.input, *graph.value_info, *graph.output]:
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
            halves.add(value.name)
    del graph.value_info[:]
    for weight in graph.initializer:
        if weight.data_type == TensorProto.FLOAT16:
            nodes.append(
                helper.make_node("Cast", [f"{weight.name}/half"], [weight.name], to=TensorProto.FLOAT)
            )
            weight.name += "/half"
    for node in graph.node:
        if node.op_type == "Cast" and node.attribute[0].i == TensorProto.FLOAT16:
            node.attribute[0].i = TensorProto.FLOAT
        nodes.append(node)
        for name in halves.intersection(node.output):
            nodes.append(helper.make_node("Abs", [name], [f"{name}/size"]))
            nodes.append(helper.make_node("ReduceMax", [f"{name}/size"], [name + _PEAK], keepdims=0))
            graph.output.append(helper.make_tensor_value_info(name + _PEAK, TensorProto.FLOAT, []))
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    return InstrumentedGraph(model.SerializeToString(), path.parent)
