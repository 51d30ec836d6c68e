"""Facts about this machine and a bundle on it, for a bug report. None of them is an input or an output."""

import platform
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import Manifest, Probe
from blockdraft.engines.backends import default_backend, open_backend
from blockdraft.engines.base import Arrays, Engine
from blockdraft.engines.budget import ThreadBudget
from blockdraft.engines.gpu.cuda import Cuda
from blockdraft.engines.gpu.driver import as_version, driver_cuda
from blockdraft.engines.names import CPU_BACKENDS, MODULES
from blockdraft.engines.native.program import instruction_set, why_unavailable
from blockdraft.engines.precision import choose_precision
from blockdraft.engines.processor import cpu_name
from blockdraft.engines.rows import Head, Row, Source, Tree
from blockdraft.engines.tensorrt.build import build_engines, open_store
from blockdraft.engines.tensorrt.library import installed_tensorrt
from blockdraft.engines.threads import available_threads
from blockdraft.generator import Generator
from blockdraft.options import Options
from blockdraft.text.prompt import with_any_language
from blockdraft.timing import built_in_sounds, decode, time_drafting

Section = Callable[[], Iterator[str]]

_PACKAGES = ("blockdraft", "cuda", "numpy", "nvidia", "onnx", "tensorrt", "tokenizers")
_BLOCK = 16
_TOLERANCE = 0.05  # This bounds the mean error, as a share of the mean magnitude if that is above 1.
_SENTENCES = [
    "The ferry leaves at noon.",
    "Please send us the signed contract before the end of the month.",
    "The council has decided to build a new bridge, because the old one is too narrow for buses.",
]


def printed(sections: list[Section]) -> Iterator[str]:
    """Yield the lines of the report, in Markdown. A section that fails says why, and the rest still run."""
    for section in sections:
        yield f"### {section.__name__.capitalize()}\n"
        try:
            yield from (f"- {line}" for line in section())
        except Exception as error:
            yield f"- FAILED: {type(error).__name__}: {error}"
        yield ""


def versions() -> Iterator[str]:
    yield f"Python {platform.python_version()} on {platform.platform()}"
    installed = {f"{package.name} {package.version}" for package in metadata.distributions()}
    yield ", ".join(sorted(name for name in installed if name.startswith(_PACKAGES)))


def hardware() -> Iterator[str]:
    yield f"{cpu_name()}, {available_threads()} threads"
    yield why_unavailable() or f"The fused CPU engine uses {instruction_set()}"
    yield (
        f"The driver runs CUDA {as_version(cuda)}" if (cuda := driver_cuda()) else "There is no NVIDIA driver"
    )
    query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.total,memory.used", "--format=csv"]
    if shutil.which(query[0]):
        yield from subprocess.run(query, capture_output=True, text=True).stdout.splitlines()


@dataclass
class BundleReport:
    bundle: Bundle
    inputs: list[Any]  # These are texts or recordings. Without any, built-in ones are decoded.
    backend: str
    precision: str | None
    engine_dir: str | None
    device_index: int

    def __post_init__(self) -> None:
        # A report is wanted most when TensorRT fails, so `auto` does not pass over it here.
        if self.backend == "auto":
            self.backend = installed_tensorrt() or default_backend(self.bundle, "auto", self.engine_dir)
        self._folder, self._options = Path(self.engine_dir) if self.engine_dir else None, Options()
        if not self.bundle.manifest.speech:
            self.inputs = self.inputs or _SENTENCES
            self._options = with_any_language(self.bundle.manifest, Options(raw=True, truncate=True))
        elif not self.inputs:
            self.inputs, self._options = built_in_sounds(self._options)

    def sections(self) -> list[Section]:
        if self.backend in CPU_BACKENDS:
            return [self.model, self.latency]
        return [self.model, self.engines, self.parity, self.capture, self.latency]

    def model(self) -> Iterator[str]:
        manifest = self.bundle.manifest
        drafter = manifest.drafter.kind if manifest.drafter else "no"
        yield f"{manifest.origin.name}, format {manifest.format_version}, {drafter} drafter"
        yield f"The backend is {self.backend}"

    def engines(self) -> Iterator[str]:
        yield Cuda(self.backend, self.device_index).gpu
        if self.backend in MODULES:
            precision = choose_precision(self.bundle, self.precision, self.backend)
            store = open_store(self.bundle, self.backend, precision, self._folder, self.device_index)
            if not any(engine.exists() for engine in store.graphs()):  # A user's own limits are kept.
                build_engines(
                    self.bundle.folder,
                    backend=self.backend,
                    precision=precision,
                    engine_dir=self._folder,
                    device_index=self.device_index,
                )
            for engine, record in store.records().items():
                yield f"{engine.name}: the {record.form} graph, {record.limits}"
        with self._load() as generator:
            checked = "right" if self.bundle.manifest.probes else "missing"
            yield f"{generator.backend} in {generator.precision} loads, and the probes are {checked}"

    def parity(self) -> Iterator[str]:
        """Compare each output with the CPU's in FP32. It skips the check at load, so as to locate a fault."""
        if "fp32" not in self.bundle.manifest.precisions or not self.bundle.manifest.probes:
            yield "Not run: it needs a current bundle with fp32. Export with --precision fp32,fp16."
            return
        budget = ThreadBudget()
        opened = open_backend(
            self.bundle, self.backend, self.precision, budget, self._folder, self.device_index
        )
        with closing(opened):
            verifier = opened.engines["verifier"]
            limit = verifier.capabilities.max_source_tokens
            probe = next(probe for probe in self.bundle.manifest.probes if len(probe.source_ids) <= limit)
            outputs = _outputs(verifier, probe, self.bundle.manifest)
        reference = open_backend(self.bundle, "cpu", "fp32", budget, None).engines["verifier"]
        for name, expected in _outputs(reference, probe, self.bundle.manifest).items():
            errors = np.abs(outputs[name] - expected)
            verdict = (
                "matches" if errors.mean() <= _TOLERANCE * max(np.abs(expected).mean(), 1) else "DIFFERS"
            )
            yield f"{name}: {verdict}, mean error {errors.mean():.2g}, largest {errors.max():.2g}"

    def capture(self) -> Iterator[str]:
        with self._load() as generator:
            assert generator.runtime.backend.gpu is not None
            graphs = generator.runtime.backend.gpu.graphs
            for label in ("From load", "Again"):
                graphs.replayed_runs = graphs.uncaptured_runs = 0
                decode(generator, self.inputs, self._options)
                total = graphs.replayed_runs + graphs.uncaptured_runs
                yield f"{label}: {graphs.replayed_runs / total:.1%} of {total} runs replayed"

    def latency(self) -> Iterator[str]:
        """Time one input at a time, in a second round, by which every shape has been captured."""
        with self._load() as generator:
            for _ in range(2):
                batches = ([each] for each in self.inputs)
                timed = time_drafting(generator, batches, replace(self._options, batch_size=1))
        for name, timing in (("Plain", timed.plain), ("Drafted", timed.drafted)):
            yield f"{name}: median {timing.median_ms:.1f} ms, {timing.tokens_per_pass:.2f} tokens a pass"
        yield f"Drafting gives {timed.speed_up:.2f}x, with {timed.identical} of {timed.inputs} equal"

    def _load(self) -> Generator:
        return Generator(
            self.bundle,
            backend=self.backend,
            precision=self.precision,
            engine_dir=self.engine_dir,
            device_index=self.device_index,
        )


def _outputs(verifier: Engine, probe: Probe, manifest: Manifest) -> Arrays:
    [states] = verifier.encode([row := Row(Source.of_probe(probe.source_ids, manifest))])
    outputs = {"encoder_states": verifier.to_host(states)}
    tree = Tree.chain(probe.decoder_ids[:_BLOCK])
    scores = verifier.score({row: tree}, Head(hidden_states=True, logits=True))[row]
    return outputs | {name: getattr(scores, name) for name in ("hidden_states", "logits", "best_scores")}
