"""How near the FP16 graphs come to overflow.

The CPU computes much of an FP16 graph in FP32, which hides overflow. So here all of it is computed in FP32,
and the peak of every tensor that is FP16 in the graph is recorded.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import TensorProto, helper

from blockdraft.bundle import tensors
from blockdraft.bundle.folder import Bundle
from blockdraft.runtime.cached_model import block_inputs, source_inputs
from blockdraft.runtime.generator import Generator
from blockdraft.runtime.options import Options

SAFE_PEAK = float(np.finfo(np.float16).max) / 2

_PEAK = "/peak"

Example = tuple[list[int], list[int]]  # the inputs of the encoder and of the decoder


@dataclass(frozen=True, order=True)
class Peak:
    value: float
    tensor: str

    @property
    def is_safe(self) -> bool:
        return self.value < SAFE_PEAK

    def __str__(self) -> str:
        return f"the highest FP16 value is {self.value:,.0f}, in {self.tensor} (safe under {SAFE_PEAK:,.0f})"


def decoded_examples(generator: Generator, texts: list[str], options: Options) -> list[Example]:
    prompts = [generator.prompter.build(text, replace(options, truncate=True)) for text in texts]
    results = generator.generate_from_ids([it.source_ids for it in prompts], options)
    return [
        (
            prompt.source_ids,
            [prompt.rules.start_token or 0, *result.token_ids][: result.generated_tokens or 1],
        )
        for prompt, result in zip(prompts, results, strict=True)
    ]


def highest_peak(bundle: Bundle, examples: Iterable[Example]) -> Peak:
    """Over the verifier's graphs."""
    graphs, peaks = bundle.manifest.precisions["fp16"], []
    encoder, decoder = (_probe(bundle.folder / it.name) for it in (graphs.encoder, graphs.decoder))
    for source, tokens in examples:
        values: dict[str, NDArray[Any]] = source_inputs([source]) | block_inputs([tokens], [0])
        spare = np.full((1, len(tokens), 1), bundle.manifest.model.target_vocabulary)
        values |= {tensors.BANNED: spare, tensors.PENALISED: spare}
        for it in decoder.get_inputs():
            if "capacity" in it.shape:
                values[it.name] = np.zeros((1, it.shape[1], len(tokens), it.shape[3]), np.float32)
        for session in (encoder, decoder):
            outputs = session.run(None, {it.name: values[it.name] for it in session.get_inputs()})
            values |= dict(zip((it.name for it in session.get_outputs()), outputs, strict=True))
            peaks += [
                Peak(float(np.nan_to_num(values.pop(name), nan=np.inf)), name.removesuffix(_PEAK))
                for name in list(values)
                if name.endswith(_PEAK)
            ]
    return max(peaks)


def _probe(path: Path) -> Any:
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
        if node.op_type == "Cast":
            node.attribute[0].i = TensorProto.FLOAT
        nodes.append(node)
        for name in halves.intersection(node.output):
            nodes.append(helper.make_node("Abs", [name], [f"{name}/size"]))
            nodes.append(helper.make_node("ReduceMax", [f"{name}/size"], [name + _PEAK], keepdims=0))
            graph.output.append(helper.make_tensor_value_info(name + _PEAK, TensorProto.FLOAT, []))
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    # In the order written, each peak is taken as its tensor is made, and the tensor need not be kept.
    options.execution_order, options.log_severity_level = onnxruntime.ExecutionOrder.PRIORITY_BASED, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
