"""A product with a weight matrix, in each precision."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from onnx import TensorProto

from blockdraft.bundle import contract
from blockdraft.bundle.manifest import GPU_INT8
from blockdraft.export.graphs.graph import CONTRIB, Graph
from blockdraft.export.spec import Linear, Weight

# Without VNNI, x86 sums two products of 8 bits in 16 bits, which saturates unless weights have 7.
_CPU_WEIGHT_LIMIT = 64


def project(graph: Graph, site: str, states: str, spec: Linear, *, fp32: bool, relu: bool) -> str:
    """Multiply `states`, [tokens, inputs], by a weight, after a ReLU if `relu`. `fp32` rules out FP16."""
    result, weight, scales = _product(graph, site, states, spec, fp32=fp32, relu=relu)
    stored = graph.stored[weight]
    if scales is not None:  # ONNX Runtime wants it transposed
        stored = replace(stored, shape=stored.shape[::-1], strides=stored.strides[::-1])
    bias = None if graph.mixed else graph.store(spec.bias)
    return graph.fusion.add(
        "linear",
        result,
        input=states,
        weight=stored,
        scales=graph.stored.get(scales or ""),
        bias=bias,
        is_rectified=relu or None,
    )


class _Product(NamedTuple):
    result: str
    weight: str
    scales: str | None = None


def _product(graph: Graph, site: str, states: str, spec: Linear, *, fp32: bool, relu: bool) -> _Product:
    def rectified() -> str:
        return graph.op("Relu", states) if relu else states

    # The verifier's candidates are scored again, so a probe need not ask what INT8 does to its logits.
    if (
        not graph.is_int8
        or site in graph.tuning.unquantised
        or (graph.instrument and site.endswith(contract.LOGITS))
    ):
        half = graph.mixed and not fp32 and site not in graph.tuning.fp32_sites
        taken = rectified()
        product = _real(graph, taken, spec, half=half)
        graph.watch(site, taken, product.result)
        return product
    if graph.precision == GPU_INT8:
        product = _scaled_by_calibration(graph, rectified(), spec, graph.tuning.peaks[site])
    else:
        product = _scaled_by_row(graph, states, spec, relu=relu)
    if graph.instrument == "switches":
        switch, real = graph.input(site, [], TensorProto.BOOL), _real(graph, rectified(), spec)
        return product._replace(result=graph.op("Where", switch, product.result, real.result))
    return product


def _real(graph: Graph, states: str, spec: Linear, *, half: bool = False) -> _Product:
    weights = [graph.weight(array, half=half) for array in (spec.weight, spec.bias) if array is not None]
    return _Product(graph.op("Gemm", graph.half(states) if half else states, *weights, transB=1), weights[0])


def _scaled_by_row(graph: Graph, states: str, spec: Linear, *, relu: bool) -> _Product:
    """Each token has its own scale and integer sums are exact, so no token can affect another."""
    # After a ReLU all 8 bits go to positive values, and saturation at 0 does the ReLU's work.
    step, zero = (
        graph.real(1 / (255 if relu else 127)),
        graph.constant(np.array(0 if relu else 128, np.uint8)),
    )
    if states not in graph.quantised:
        peaks = graph.op("ReduceMax", states if relu else graph.op("Abs", states), graph.ints([1]))
        peaks = graph.op("Relu", peaks) if relu else peaks  # a row of zeros is multiplied by 0 in the end
        graph.quantised[states] = (
            graph.op("QuantizeLinear", graph.op("Div", states, peaks), step, zero),
            peaks,
        )
    levels, peaks = graph.quantised[states]
    quantised, factors = _quantise(spec.weight, _CPU_WEIGHT_LIMIT)
    weight, scales = graph.weight(quantised.T), graph.weight(factors)
    sums = graph.op("MatMulIntegerToFloat", levels, weight, step, scales, zero, domain=CONTRIB)
    return _Product(_biased(graph, graph.op("Mul", sums, peaks), spec), weight, scales)


def _scaled_by_calibration(graph: Graph, states: str, spec: Linear, peak: float) -> _Product:
    """Write symmetric Q/DQ pairs around a Gemm, which TensorRT fuses into an INT8 kernel."""
    step, zero = graph.real((peak or 1) / 127), graph.constant(np.array(0, np.int8))
    states = graph.op("DequantizeLinear", graph.op("QuantizeLinear", states, step, zero), step, zero)
    quantised, factors = _quantise(spec.weight, 127)
    weight, scales = graph.weight(quantised), graph.weight(factors)
    restored = graph.op("DequantizeLinear", weight, scales, axis=0)
    return _Product(_biased(graph, graph.op("Gemm", states, restored, transB=1), spec), weight)


def _biased(graph: Graph, product: str, spec: Linear) -> str:
    return product if spec.bias is None else graph.op("Add", product, graph.weight(spec.bias))


def _quantise(weight: Weight, limit: int) -> tuple[NDArray[np.int8], Weight]:
    """Quantise a weight symmetrically, with a scale for each output."""
    scales = np.maximum(np.abs(weight).max(axis=1), np.float32(1e-20)) / np.float32(limit)
    return np.rint(weight / scales[:, None]).astype(np.int8), scales
