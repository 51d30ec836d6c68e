"""Timing decoders against each other: each input goes to every side in turn."""

import time
from dataclasses import dataclass, field
from importlib import import_module

import click
from sacrebleu import BLEU

from benchmarks.peers import Decoder, Output
from blockdraft import Generator
from blockdraft.bundle.manifest import FUSED
from blockdraft.checkpoints import find_bundle
from blockdraft.cli.progress import with_progress
from blockdraft.engines.names import BACKENDS, CPU_BACKENDS
from blockdraft.engines.native.program import instruction_set
from blockdraft.engines.processor import cpu_name
from blockdraft.engines.tensorrt.build import build_engines

SETTLE_SECONDS = 0.05  # lets one side's spinning threads go idle before the next is timed
PACKING_SECONDS = 2  # lets the 4-bit drafter be packed, which would take a core from another side

device_flag = click.option(
    "--device",
    type=click.Choice(BACKENDS[1:]),
    default="cpu",
    help="Our backend. With a GPU's, every side runs on the GPU in FP16.",
)
precision_flag = click.option(
    "--precision", type=click.Choice(["fp32", "fp16", "int8"]), help="For every side."
)


def load_on(
    device: str, model: str, threads: int | None, task: str | None = None, precision: str | None = None
) -> Generator:
    """Exports a checkpoint, and builds engines, if that has not been done."""
    precision = precision or ("fp32" if device in CPU_BACKENDS else "fp16")
    bundle = find_bundle(model, task=task, prefix=None, precision=precision)
    if device.startswith("tensorrt"):
        build_engines(bundle.folder, backend=device, precision=precision)
    return Generator(bundle, backend=device, precision=precision, threads=threads)


@dataclass
class Record:
    seconds: list[float] = field(default_factory=list)  # for each batch
    outputs: list[Output] = field(default_factory=list)

    def speed_over(self, other: "Record") -> str:
        return f"{sum(other.seconds) / sum(self.seconds):.2f}x"

    def bleu(self, references: list[str]) -> str:
        return f"{BLEU().corpus_score([output.text for output in self.outputs], [references]).score:.1f}"

    def tokens_per_pass(self) -> str:
        passes = sum(output.passes for output in self.outputs)
        return f"{sum(output.tokens for output in self.outputs) / passes:.2f}" if passes else ""

    def agreement(self, other: "Record") -> str:
        same = sum(a.token_ids == b.token_ids for a, b in zip(self.outputs, other.outputs, strict=True))
        return f"{same} of {len(self.outputs)}"


def race(sides: dict[str, Decoder], texts: list[str], batch_size: int) -> dict[str, Record]:
    batches = [texts[at : at + batch_size] for at in range(0, len(texts), batch_size)]
    records, names = {name: Record() for name in sides}, list(sides)
    for decode in sides.values():
        decode(batches[0][:32])  # This warms it up.
    time.sleep(PACKING_SECONDS)
    for index, batch in enumerate(with_progress(batches)):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            time.sleep(SETTLE_SECONDS)
            start = time.perf_counter()
            records[name].outputs += sides[name](batch)
            records[name].seconds.append(time.perf_counter() - start)
    return records


def markdown(table: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [table[0], ["---"] * len(table[0]), *table[1:]])


def report(generator: Generator, inputs: int, batch_size: int, table: list[list[str]]) -> str:
    """The set-up, then `table` in Markdown. Its first row is the header."""
    on_gpu = generator.backend not in CPU_BACKENDS
    device = f"{generator.setup.processor} by {generator.backend}, " if on_gpu else ""
    if generator.setup.backend == FUSED:
        device = f"{instruction_set()}, "
    packages = ("onnxruntime", "ctranslate2", "transformers", "torch")
    return "\n".join(
        [
            f"{generator.bundle.manifest.origin.name}, {inputs} inputs, {generator.precision}, "
            f"batch {batch_size}, {device}{generator.threads} threads, {cpu_name()}",
            ", ".join(f"{name} {import_module(name).__version__}" for name in packages) + "\n",
            markdown(table),
        ]
    )
