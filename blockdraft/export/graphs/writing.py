"""Putting a pair of graphs and their weights into a bundle."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import msgspec

from blockdraft.bundle.manifest import CPU_PRECISIONS, GPU_INT8, Graphs, Rules
from blockdraft.bundle.program import Programs
from blockdraft.bundle.staging import Staging
from blockdraft.errors import OptionError
from blockdraft.export.graphs.graph import Graph, Numerics, WeightFile
from blockdraft.export.graphs.network import decoder_graph, encoder_graph
from blockdraft.export.spec import Network

PRECISIONS = ("fp32", "fp16", "int8")

_DRAFTER_PREFIX = "drafter-"


class Writers(NamedTuple):
    encoder: Callable[[WeightFile], Graph]
    decoder: Callable[[WeightFile], Graph]


def parse_precisions(listed: str, known: tuple[str, ...] = PRECISIONS) -> list[str]:
    precisions = list(dict.fromkeys(name.strip() for name in listed.split(",")))
    if unknown := [name for name in precisions if name not in known]:
        reason = f"Cannot write the precision {unknown[0]!r}. Choose from: {', '.join(known)}."
        raise OptionError(reason, "precision")
    return precisions


def verifier_writers(network: Network, rules: Rules) -> Writers:
    decoder = partial(decoder_graph, network, repetition_penalty=rules.repetition_penalty)
    return Writers(partial(encoder_graph, network), decoder)


def write_graphs(staging: Staging, writers: Writers, numerics: Numerics, prefix: str = "") -> Graphs:
    with (staging.folder / f"{prefix}weights.bin").open("wb") as stream:
        shared = WeightFile(stream, numerics)
        encoder, decoder = writers.encoder(shared), writers.decoder(shared)
    weights, programs = staging.adopt(f"{prefix}weights.bin"), None
    if numerics.precision in CPU_PRECISIONS:
        content = msgspec.json.encode(Programs(encoder.program(), decoder.program()))
        programs = staging.write(f"{prefix}programs.json", content)
    return Graphs(
        encoder=staging.write(f"{prefix}encoder.onnx", encoder.serialise(weights.name)),
        decoder=staging.write(f"{prefix}decoder.onnx", decoder.serialise(weights.name)),
        weights=weights,
        programs=programs,
    )


def write_drafter(
    staging: Staging, writers: Writers, precisions: Iterable[str], *, quantise: bool
) -> dict[str, Graphs]:
    """Write graphs to go with each of the verifier's precisions. A tiny drafter is no faster in INT8."""
    substitutes = {GPU_INT8: "fp16", "int8": "int8" if quantise else "fp32"}
    own = {name: substitutes.get(name, name) for name in precisions}
    written = {
        name: write_graphs(staging, writers, Numerics(name), _DRAFTER_PREFIX) for name in {*own.values()}
    }
    return {theirs: written[ours] for theirs, ours in own.items()}
