"""What can be counted of the GPU path without a GPU, from the real TensorRT-RTX builder and from the doubles.

python -m benchmarks.gpu_counts BUNDLE wmt/newstest2013.en-de.en

The doubles compute on the CPU, so a small model is quicker. No figure is a GPU's time.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from tempfile import TemporaryDirectory

import click

from benchmarks.workload import read_inputs
from blockdraft import Generator, Options
from blockdraft.bundle.folder import Bundle
from blockdraft.engines.gpu.limits import Limits
from blockdraft.engines.precision import choose_precision
from blockdraft.engines.processor import cpu_name
from blockdraft.engines.tensorrt.build import build_engines
from blockdraft.engines.threads import available_threads
from blockdraft.errors import BlockdraftError
from blockdraft.text.prompt import with_any_language
from tests.backends import simulated, simulated_provider
from tests.doubles import tensorrt
from tests.doubles.cuda import Machine
from tests.doubles.null_gpu import DRAFT_LEN, step_times
from tests.engines.engine_log import decoder_layers

LABELS = {
    "captured_share": "Runs replayed from a CUDA graph, on TensorRT",
    "contexts": "Execution contexts made",
    "cuda_captured_share": "Runs replayed from a CUDA graph, on `--backend cuda`",
    "layers": "Layers of the verifier's decoder",
    "whole_cache_layout_layers": "Those that only change the layout of a whole cache",
    "used_cache_layout_layers": "Those that do so for its used length",
    "weight_bytes_per_pass": "Bytes of weights that a pass reads",
    "draft_synchronisations": f"Host synchronisations for the drafter's draft of {DRAFT_LEN}",
    "python_plain_step_ms": "Python's ms in a plain step",
    "python_drafted_step_ms": f"Python's ms in a step of {DRAFT_LEN} drafted tokens",
    "python_step_ratio": "Their ratio",
}


@contextmanager
def on_doubles(
    bundle: Bundle, backend: str, precision: str, folder: str
) -> Iterator[tuple[Generator, Machine]]:
    with simulated(Machine()) as machine, simulated_provider(machine):
        settings = {"backend": backend, "precision": precision, "engine_dir": folder}
        if backend != "cuda":
            build_engines(bundle.folder, **settings)
        with Generator(bundle, **settings) as generator:
            yield generator, machine


def captured_share(generator: Generator, machine: Machine, warm_up: list[str], texts: list[str]) -> float:
    options = with_any_language(generator.bundle.manifest, Options(raw=True, truncate=True))
    generator.generate(warm_up, options)
    machine.runs.clear()
    generator.generate(texts, options)
    return machine.runs["replayed"] / machine.runs.total()


def draft_synchronisations(generator: Generator, machine: Machine, text: str) -> float | None:
    """Every step drafts, and then waits once for the verifier."""
    if generator.bundle.manifest.drafter is None:
        return None
    options = with_any_language(generator.bundle.manifest, Options(raw=True, truncate=True, drafter="model"))
    for _ in range(3):  # a capture waits too
        before = machine.calls["cudaStreamSynchronize"]
        [result] = generator.generate(text, replace(options, block_size=DRAFT_LEN))
    return (machine.calls["cudaStreamSynchronize"] - before) / result.verifier_passes - 1


def count(bundle: Bundle, warm_up: list[str], texts: list[str]) -> dict[str, float | None]:
    precision, counts = choose_precision(bundle, None, "tensorrt"), dict[str, float | None]()
    with TemporaryDirectory() as folder:
        with on_doubles(bundle, "tensorrt-rtx", precision, folder) as (generator, machine):
            counts["captured_share"] = captured_share(generator, machine, warm_up, texts)
            counts["contexts"] = machine.calls["create_execution_context"]
            counts["draft_synchronisations"] = draft_synchronisations(generator, machine, texts[0])
        with on_doubles(bundle, "cuda", precision, folder) as (generator, machine):
            counts["cuda_captured_share"] = captured_share(generator, machine, warm_up, texts)
        plain, drafted = step_times(bundle, precision, folder, texts[0])
    layers = decoder_layers(bundle, precision)
    capacity = Limits.of(bundle.manifest).axes(bundle.manifest, "verifier")["capacity"]
    whole = [layer.writes_axis(capacity) for layer in layers if layer.moves_cache]
    counts |= {
        "layers": len(layers),
        "whole_cache_layout_layers": whole.count(True),
        "used_cache_layout_layers": whole.count(False),
        "weight_bytes_per_pass": sum(layer.weight_bytes for layer in layers),
        "python_plain_step_ms": 1000 * plain,
        "python_drafted_step_ms": 1000 * drafted,
        "python_step_ratio": drafted / plain,
    }
    return {name: counts[name] for name in LABELS}


@click.command(help=__doc__)
@click.argument("bundle")
@click.argument("inputs")
@click.option(
    "--limit",
    type=click.IntRange(min=1),
    default=200,
    show_default=True,
    help="Lines to count on. As many of the next are the warm-up, or the same if there are too few.",
)
@click.option("--json", "as_json", is_flag=True)
def main(bundle: str, inputs: str, limit: int, as_json: bool) -> None:
    lines, tensorrt.THREADS = read_inputs(inputs), available_threads()
    texts = lines[:limit]
    try:
        counts = count(
            Bundle.open(bundle), lines[limit : 2 * limit] if len(lines) >= 2 * limit else texts, texts
        )
    except BlockdraftError as error:
        raise click.ClickException(str(error)) from error
    if as_json:
        click.echo(json.dumps(counts))
        return
    click.echo(f"{bundle}, {len(texts)} inputs, Python on {cpu_name()}\n\n| Count | Value |\n| --- | --- |")
    for name, value in counts.items():
        if value is not None:
            click.echo(f"| {LABELS[name]} | {round(value, 3):,} |")


if __name__ == "__main__":
    main()
