"""Putting a pair of graphs and their weights into a bundle."""

from collections.abc import Callable, Iterable

from blockdraft.bundle.manifest import Graphs
from blockdraft.bundle.staging import Staging
from blockdraft.export.graph import Graph, WeightFile

PRECISIONS = ("fp32", "fp16")

GraphWriter = Callable[[WeightFile], Graph]


def write_graphs(
    staging: Staging, precisions: Iterable[str], encoder: GraphWriter, decoder: GraphWriter, prefix: str = ""
) -> dict[str, Graphs]:
    written = {}
    for precision in precisions:
        with (staging.folder / f"{prefix}weights.bin").open("wb") as stream:
            shared = WeightFile(stream, mixed=precision == "fp16")
            graphs = {"encoder": encoder(shared), "decoder": decoder(shared)}
        weights = staging.adopt(f"{prefix}weights.bin")
        files = {
            name: staging.write(f"{prefix}{name}.onnx", it.serialise(weights.name))
            for name, it in graphs.items()
        }
        written[precision] = Graphs(weights=weights, **files)
    return written
