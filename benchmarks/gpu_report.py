"""Facts about this GPU, to paste into a bug report. A section that fails says why, and the rest run.

python -m benchmarks.gpu_report BUNDLE --backend tensorrt

It builds the engines if there are none. It prints no input or output text.
"""

import platform
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import click
import numpy as np

from benchmarks.workload import read_inputs
from blockdraft import Generator, Options
from blockdraft.bundle.folder import Bundle
from blockdraft.engines.backends import open_backend
from blockdraft.engines.budget import ThreadBudget
from blockdraft.engines.gpu.cuda import Cuda
from blockdraft.engines.names import MODULES
from blockdraft.engines.processor import cpu_name
from blockdraft.engines.tensorrt.build import build_engines
from blockdraft.engines.tensorrt.store import Store
from blockdraft.errors import BlockdraftError
from blockdraft.text.prompt import with_any_language
from blockdraft.timing import time_drafting

_PACKAGES = ("blockdraft", "tensorrt", "cuda", "onnx", "polygraphy", "ctranslate2", "nvidia")
_SENTENCES = Path(__file__).parents[1] / "examples/sentences.txt"


class Report:
    def __init__(self, bundle: Bundle, texts: list[str], backend: str, precision: str | None) -> None:
        self._bundle, self._texts, self._backend, self._precision = bundle, texts, backend, precision
        self._options = with_any_language(bundle.manifest, Options(raw=True, truncate=True))

    def versions(self) -> Iterator[str]:
        yield f"Python {platform.python_version()} on {platform.platform()}, {cpu_name()}"
        installed = {f"{package.name} {package.version}" for package in metadata.distributions()}
        yield ", ".join(sorted(name for name in installed if name.startswith(_PACKAGES)))
        manifest = self._bundle.manifest
        drafter = manifest.drafter.kind if manifest.drafter else "no"
        yield f"{manifest.origin.name}, format {manifest.format_version}, {drafter} drafter"

    def card(self) -> Iterator[str]:
        yield Cuda().gpu
        query = ["nvidia-smi", "--query-gpu=driver_version,memory.total,memory.used", "--format=csv"]
        if shutil.which(query[0]):
            yield from subprocess.run(query, capture_output=True, text=True).stdout.splitlines()

    def engines(self) -> Iterator[str]:
        if self._backend in MODULES and not (Store.root(self._bundle, None) / self._backend).is_dir():
            build_engines(self._bundle.folder, backend=self._backend, precision=self._precision)
        with self._load() as generator:
            checked = "right" if self._bundle.manifest.probes else "missing"
            yield f"{generator.backend} in {generator.precision} loads, and the probes are {checked}"

    def parity(self) -> Iterator[str]:
        from benchmarks.gpu_parity import parity  # needs polygraphy and onnxruntime

        backend = open_backend(self._bundle, self._backend, self._precision, ThreadBudget(1), None)
        with closing(backend.gpu.device):
            yield from parity(self._bundle, backend)

    def capture(self) -> Iterator[str]:
        with self._load() as generator:
            graphs = generator.runtime.backend.gpu.graphs
            for label in ("From load", "Again"):
                graphs.replayed_runs = graphs.uncaptured_runs = 0
                generator.generate(self._texts, self._options)
                total = graphs.replayed_runs + graphs.uncaptured_runs
                yield f"{label}: {graphs.replayed_runs / total:.1%} of {total} runs replayed"

    def latency(self) -> Iterator[str]:
        """At batch 1, once every shape has been captured."""
        options = replace(self._options, batch_size=1)
        with self._load() as generator:
            for _ in range(2):
                timed = time_drafting(generator, ([text] for text in self._texts), options)
            for name, timing in (("Plain", timed.plain), ("Drafted", timed.drafted)):
                yield f"{name}: median {timing.median_ms:.1f} ms, {timing.tokens_per_pass:.2f} tokens a pass"
            yield f"Drafting gives {timed.speed_up:.2f}x, with {timed.identical} of {timed.inputs} equal"
            if not find_spec("ctranslate2"):
                yield "CTranslate2 is not installed"
                return
            import ctranslate2

            from benchmarks.peers import Blockdraft, CTranslate2  # its converter needs transformers
            from benchmarks.race import race
            from blockdraft.export.checks.parity import load_origin

            if not ctranslate2.get_cuda_device_count():
                yield "CTranslate2 finds no GPU"
                return
            peer = CTranslate2(load_origin(self._bundle), generator, options)
            ours, theirs = race(
                {"ours": Blockdraft(generator, options), "theirs": peer}, self._texts, 1
            ).values()
            yield (
                f"CTranslate2: median {1000 * np.median(theirs.seconds):.1f} ms; drafted decoding is "
                f"{ours.speed_over(theirs)} that speed; {ours.agreement(theirs)} outputs are equal"
            )

    def _load(self) -> Generator:
        return Generator(self._bundle, backend=self._backend, precision=self._precision)


def print_section(section: Callable[[], Iterator[str]]) -> None:
    click.echo(f"\n### {section.__name__.capitalize()}\n")
    try:
        for line in section():
            click.echo(f"- {line}")
    except Exception as error:
        click.echo(f"- FAILED: {type(error).__name__}: {error}")


@click.command(help=__doc__)
@click.argument("bundle")
@click.argument("inputs", default=str(_SENTENCES))
@click.option("--backend", type=click.Choice([*MODULES, "cuda"]), default="tensorrt", show_default=True)
@click.option("--precision", type=click.Choice(["fp32", "fp16", "int8"]))
@click.option("--limit", type=click.IntRange(min=1), default=100, show_default=True)
def main(bundle: str, inputs: str, backend: str, precision: str | None, limit: int) -> None:
    try:
        report = Report(Bundle.open(bundle), read_inputs(inputs)[:limit], backend, precision)
    except BlockdraftError as error:
        raise click.ClickException(str(error)) from error
    for section in (
        report.versions,
        report.card,
        report.engines,
        report.parity,
        report.capture,
        report.latency,
    ):
        print_section(section)


if __name__ == "__main__":
    main()
