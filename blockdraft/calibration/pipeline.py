"""From samples to a calibrated bundle. Everything is staged, and published in one step at the end."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from msgspec import structs

from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import CPU_PRECISIONS, GPU_INT8, Calibration, Manifest, Preset
from blockdraft.bundle.staging import Staging, staged
from blockdraft.bundle.tasks import task_view
from blockdraft.calibration.fidelity import Baseline, forced_choices, measure_fidelity
from blockdraft.calibration.findings import Drafting, Fidelity, Findings, Search
from blockdraft.calibration.options import CalibrationOptions
from blockdraft.calibration.pass_costs import measure_costs
from blockdraft.calibration.quality import default_metrics
from blockdraft.calibration.samples import Sample, decodable, for_seconds, read_recordings, read_samples
from blockdraft.calibration.search import MIN_SAMPLES, search_relaxation
from blockdraft.calibration.trials import try_drafting
from blockdraft.calibration.tuning import tune
from blockdraft.engines.backends import default_backend, require_backend
from blockdraft.engines.names import CPU_BACKENDS, MODULES
from blockdraft.engines.tensorrt.build import build_engines
from blockdraft.engines.tensorrt.store import plainest_form
from blockdraft.errors import CalibrationError, CheckpointError
from blockdraft.export.attach import drafter_for
from blockdraft.export.checks.parity import load_origin
from blockdraft.export.graphs.graph import Numerics
from blockdraft.export.graphs.writing import PRECISIONS, Writers, parse_precisions, write_graphs
from blockdraft.export.precision.ranges import highest_peak
from blockdraft.export.upgrade import upgraded, writers_for
from blockdraft.files.input_file import InputFile
from blockdraft.generator import Generator
from blockdraft.options import SPEECH_OPTIONS, TEXT_OPTIONS, require_unset
from blockdraft.speech.features import POSITION

logger = logging.getLogger(__name__)

_TIMED = {
    **dict.fromkeys(CPU_BACKENDS, CPU_PRECISIONS),
    **dict.fromkeys(MODULES, ("fp16", GPU_INT8, "fp32")),
    "cuda": ("fp16", "fp32"),
}


def calibrate_bundle(
    bundle: str | Path,
    samples: str | Path | InputFile,
    references: str | Path | InputFile | None = None,
    options: CalibrationOptions | None = None,
    *,
    before_publishing: Callable[[Findings], None] = lambda findings: None,
) -> Findings:
    started, options = time.monotonic(), options or CalibrationOptions()
    folder, manifest = (opened := Bundle.open(bundle)).folder, opened.manifest
    require_backend(options.backend, options.device_index)
    files = InputFile.of(samples), None if references is None else InputFile.of(references)
    if manifest.speech:
        require_unset(options.decoding, TEXT_OPTIONS, "text")
        lines = read_recordings(*files, manifest.model.max_source_tokens * POSITION)
    else:
        require_unset(options.decoding, SPEECH_OPTIONS, "speech")
        options = replace(options, decoding=replace(options.decoding, raw=True, truncate=True))
        lines = read_samples(*files)
    if options.max_quality_loss is not None and len(lines) < MIN_SAMPLES:
        raise CalibrationError(
            f"{samples} has {len(lines)} different samples, too few to search and then confirm a setting. "
            f"Give at least {MIN_SAMPLES}; hundreds are better."
        )
    with staged(folder) as staging:
        job = _Job(Bundle.open(folder), staging, lines, options)  # the bundle as it is under the lock
        fidelities = job.calibrate_precisions(started + 60 * options.minutes)
        drafting, search = job.calibrate_decoding(started + 60 * options.minutes)
        findings = Findings(
            model=job.manifest.origin.name,
            baseline=fidelities[0].precision,
            has_references=lines[0].reference is not None,
            precisions=fidelities,
            drafting=drafting,
            search=search,
            seconds=time.monotonic() - started,
        )
        before_publishing(findings)
        staging.publish(job.outcome(drafting, search))
    return findings


class _Job:
    def __init__(
        self, bundle: Bundle, staging: Staging, samples: list[Sample], options: CalibrationOptions
    ) -> None:
        self._original, self._staging, self._samples, self._options = bundle, staging, samples, options
        held = bundle.manifest.precisions
        self._precisions = parse_precisions(options.precision or ",".join(held), (*PRECISIONS, GPU_INT8))
        for_gpu = {"fp16", GPU_INT8} & {*held, *self._precisions} or any(map(find_spec, MODULES.values()))
        if "int8" in self._precisions and GPU_INT8 not in self._precisions and for_gpu:
            self._precisions.append(GPU_INT8)
        self._backend = default_backend(bundle, options.backend, options.engine_dir)
        self.manifest = bundle.manifest
        self._metrics: list[str] = []

    def calibrate_precisions(self, deadline: float) -> list[Fidelity]:
        low, decoding = [name for name in self._precisions if name != "fp32"], self._options.decoding
        writers = self._load_writers(low) if low else None
        # A third of the time is left for decoding, and the rest is cut into equal shares.
        share = (deadline - time.monotonic()) * 2 / 3 / (3 + 5 * max(len(low), 1))
        with self._open(self.manifest.highest_precision) as generator:
            logger.info("Decoding samples in %s", generator.precision)
            self._samples = decodable(self._samples, generator, decoding)
            baseline = Baseline.decode(generator, self._samples, decoding, 1.5 * share)
            view = task_view(self.manifest, decoding.task, decoding.prefix)
            defaults = default_metrics(view, [sample.source for sample in baseline.samples])
            self._metrics = list(dict.fromkeys([self._options.metric or defaults[0], *defaults]))
            choices = [
                token
                for example in for_seconds(baseline.examples, share / 2)
                for token in forced_choices(generator, [example])
            ]
            fidelities = [measure_fidelity(generator, baseline, choices, self._metrics, decoding, share / 2)]
        if writers is not None:
            self._write(low, writers, baseline, 2 * share)
        for precision in (name for name in low if name != baseline.precision):
            logger.info("Comparing %s with %s", precision, baseline.precision)
            with self._open(precision) as generator:
                fidelities.append(
                    measure_fidelity(generator, baseline, choices, self._metrics, decoding, share / 2)
                )
        return fidelities

    def calibrate_decoding(self, deadline: float) -> tuple[list[Drafting], Search | None]:
        options, reports, search = self._options, [], None
        timed = [name for name in _TIMED[self._backend] if name in self._precisions]
        # FP16 graphs are slow on a CPU, but a bundle may have nothing else.
        timed = timed or [self.manifest.highest_precision]
        for index, precision in enumerate(timed):
            seconds = max(deadline - time.monotonic(), 6 * options.minutes) / (len(timed) - index)
            with self._open(precision, self._backend) as generator:
                logger.info("Timing passes and drafting on %s", generator.setup)
                costs = measure_costs(generator, self._samples, options.decoding, min(0.3 * seconds, 20))
                generator.use_costs(costs)
                reports.append(try_drafting(generator, costs, self._samples, options.decoding, 0.6 * seconds))
                if options.max_quality_loss is not None and index == 0:
                    logger.info("Searching beta and tau")
                    search = search_relaxation(
                        generator, self._samples, self._metrics[0], options, 30 * options.minutes
                    )
                    deadline += 30 * options.minutes
        return reports, search

    def outcome(self, drafting: list[Drafting], search: Search | None) -> Manifest:
        old = self._original.manifest
        graphs = {
            name: files
            for name, files in self.manifest.precisions.items()
            if name in (*old.precisions, *self._precisions)
        }
        costs = dict(self.manifest.calibration.costs) | {report.setup: report.costs for report in drafting}
        presets = dict(self.manifest.calibration.presets)
        for name, preset in self.manifest.calibration.presets.items():
            precision = preset.setup.precision
            if old.calibration.tunings.get(precision) != self.manifest.calibration.tunings.get(precision):
                logger.warning("Dropping the preset %s, since its %s graphs have changed.", name, precision)
                del presets[name]
        if search is not None and (chosen := search.chosen) is not None:
            presets[search.preset] = Preset(
                beta=chosen.beta,
                tau=chosen.tau,
                metric=search.metric,
                budget=search.budget,
                loss=chosen.loss,
                setup=drafting[0].setup,
            )
        if (drafter := self.manifest.drafter) is not None:
            drafter = structs.replace(drafter, precisions={name: drafter.precisions[name] for name in graphs})
        calibration = structs.replace(self.manifest.calibration, costs=list(costs.items()), presets=presets)
        return structs.replace(self.manifest, precisions=graphs, drafter=drafter, calibration=calibration)

    def _load_writers(self, low: list[str]) -> Writers | None:
        """Graphs are written from the checkpoint. Without it, those that exist can still be measured."""
        manifest = self.manifest
        logger.info("Loading %s", self._options.checkpoint or manifest.origin.name)
        try:
            checkpoint = load_origin(self._original, self._options.checkpoint)
        except CheckpointError as error:
            if self._options.checkpoint or self._options.precision:
                raise
            logger.warning("The graphs are measured as they are. %s", error)
            low[:] = [name for name in low if name in manifest.precisions]
            self._precisions = [name for name in self._precisions if name in manifest.precisions]
            return None
        writers = writers_for(self._original, checkpoint)
        self.manifest = upgraded(manifest, checkpoint, writers, self._staging)
        if "fp32" not in manifest.precisions:
            self._add(writers, Numerics())
        return writers

    def _write(self, low: list[str], writers: Writers, baseline: Baseline, seconds: float) -> None:
        tunings = tune(low, writers, baseline.examples, self._staging, seconds)
        calibration = self.manifest.calibration
        calibration = structs.replace(calibration, tunings=calibration.tunings | tunings)
        self.manifest = structs.replace(self.manifest, calibration=calibration)
        for precision, tuning in tunings.items():
            logger.info("Writing %s", precision)
            self._add(writers, Numerics(precision, tuning))
        if "fp16" in low:
            longest = max(baseline.examples, key=lambda example: example[0].length)
            if not (peak := highest_peak(self._staging.preview(self.manifest), [longest])).is_safe:
                raise CalibrationError(
                    f"This model may still overflow in FP16: {peak}. Use --precision fp32."
                )

    def _add(self, writers: Writers, numerics: Numerics) -> None:
        graphs = self.manifest.precisions | {
            numerics.precision: write_graphs(self._staging, writers, numerics)
        }
        drafter = drafter_for(numerics.precision, self._staging.preview(self.manifest), self._staging)
        self.manifest = structs.replace(self.manifest, precisions=graphs, drafter=drafter)

    def _open(self, precision: str, backend: str = "cpu") -> Generator:
        # The stored costs are left out, since those of another setup would give a warning at each load.
        calibration = Calibration(tunings=self.manifest.calibration.tunings)
        bundle = self._staging.preview(structs.replace(self.manifest, calibration=calibration))
        settings: dict[str, Any] = {"precision": precision, "device_index": self._options.device_index}
        if backend in MODULES:  # engines for the staged graphs, deleted along with them
            folder = Path(self._options.engine_dir) if self._options.engine_dir else None
            form = plainest_form(self._original, backend, folder)
            build_engines(bundle.folder, backend=backend, graphs=form, **settings)
        return Generator(bundle, backend=backend, threads=self._options.threads, **settings)
