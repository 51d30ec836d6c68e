"""Putting a pair of graphs and their weights into a bundle."""

from collections.abc import Callable

from blockdraft.bundle.manifest import Graphs
from blockdraft.bundle.staging import Staging
from blockdraft.export.graph import Graph, WeightFile

GraphWriter = Callable[[WeightFile], Graph]


def write_graphs(staging: Staging, encoder: GraphWriter, decoder: GraphWriter, prefix: str = "") -> Graphs:
    with (staging.folder / f"{prefix}weights.bin").open("wb") as stream:
        shared = WeightFile(stream)
        graphs = {"encoder": encoder(shared), "decoder": decoder(shared)}
    weights = staging.adopt(f"{prefix}weights.bin")
    files = {
        name: staging.write(f"{prefix}{name}.onnx", it.serialise(weights.name)) for name, it in graphs.items()
    }
    return Graphs(weights=weights, **files)
