"""Timing decoders against each other: each input goes to every side in turn."""

import time
from dataclasses import dataclass, field
from importlib.metadata import version

from benchmarks.peers import Decoder, Output
from benchmarks.workload import cpu_name
from blockdraft.cli.progress import with_progress

SETTLE_SECONDS = 0.05  # lets one side's spinning threads fall asleep before the next is timed


@dataclass
class Record:
    seconds: list[float] = field(default_factory=list)  # for each batch
    outputs: list[Output] = field(default_factory=list)

    def speed_over(self, other: "Record") -> str:
        return f"{sum(other.seconds) / sum(self.seconds):.2f}x"

    def tokens_per_pass(self) -> str:
        passes = sum(it.passes for it in self.outputs)
        return f"{sum(it.tokens for it in self.outputs) / passes:.2f}" if passes else ""

    def agreement(self, other: "Record") -> str:
        same = sum(a.token_ids == b.token_ids for a, b in zip(self.outputs, other.outputs, strict=True))
        return f"{same} of {len(self.outputs)}"


def race(sides: dict[str, Decoder], texts: list[str], batch_size: int) -> dict[str, Record]:
    batches = [texts[at : at + batch_size] for at in range(0, len(texts), batch_size)]
    records, names = {name: Record() for name in sides}, list(sides)
    for decode in sides.values():
        decode(batches[0])  # warm-up
    for index, batch in enumerate(with_progress(batches)):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            time.sleep(SETTLE_SECONDS)
            start = time.perf_counter()
            records[name].outputs += sides[name](batch)
            records[name].seconds.append(time.perf_counter() - start)
    return records


def report(model: str, inputs: int, batch_size: int, threads: int, table: list[list[str]]) -> str:
    """The set-up, then `table` in Markdown. Its first row is the header."""
    packages = ("onnxruntime", "ctranslate2", "transformers", "torch")
    rows = [table[0], ["---"] * len(table[0]), *table[1:]]
    return "\n".join(
        [
            f"{model}, {inputs} inputs, FP32, batch {batch_size}, {threads} threads, {cpu_name()}",
            ", ".join(f"{name} {version(name)}" for name in packages) + "\n",
            *(f"| {' | '.join(row)} |" for row in rows),
        ]
    )
