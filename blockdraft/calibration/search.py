"""The fastest relaxed verification that keeps within a quality budget."""

from collections.abc import Iterable
from dataclasses import replace

from blockdraft.calibration.findings import MIN_SPEED_UP, Relaxation, Search
from blockdraft.calibration.options import CalibrationOptions
from blockdraft.calibration.quality import METRICS, quality_loss
from blockdraft.calibration.samples import Sample
from blockdraft.calibration.trials import run_interleaved
from blockdraft.generator import Generator

MIN_SAMPLES = 20

_EXACT = (1, 0.0)
_SETTINGS = ((2, 0.1), (2, 0.4), (3, 1.0), (4, 2.0), (5, 3.0))  # beta and tau, from strictest to loosest


def search_relaxation(
    generator: Generator, samples: list[Sample], metric: str, options: CalibrationOptions, seconds: float
) -> Search:
    """Search on half of the samples and confirm on the rest. After a failure, try only stricter settings."""
    budget = options.max_quality_loss or 0.0

    def compare(subset: list[Sample], pairs: Iterable[tuple[int, float]], seconds: float) -> list[Relaxation]:
        settings = {pair: replace(options.decoding, beta=pair[0], tau=pair[1]) for pair in (_EXACT, *pairs)}
        runs = run_interleaved(generator, subset, settings, seconds, min_items=MIN_SAMPLES // 4)
        exact = runs[_EXACT]
        references = [
            result.text if sample.reference is None else sample.reference
            for sample, result in zip(subset, exact.results, strict=False)
        ]
        scores = {
            pair: METRICS[metric]([result.text for result in run.results], references)
            for pair, run in runs.items()
        }
        return [
            Relaxation(
                beta=beta,
                tau=tau,
                samples=len(references),
                speed_up=exact.seconds / run.seconds,
                loss=quality_loss(metric, scores[_EXACT], scores[beta, tau]),
            )
            for (beta, tau), run in runs.items()
            if beta > 1
        ]

    def is_good(trial: Relaxation) -> bool:
        return trial.loss <= budget and trial.speed_up >= MIN_SPEED_UP

    allowed = [pair for pair in _SETTINGS if pair[0] <= generator.bundle.manifest.model.candidates]
    searched, chosen = compare(samples[::2], allowed, 0.6 * seconds), None
    confirmations: list[Relaxation] = []
    for candidate in sorted(filter(is_good, searched), key=lambda trial: -trial.speed_up):
        if chosen is None and all(candidate.tau < trial.tau for trial in confirmations):
            confirmations += compare(samples[1::2], [(candidate.beta, candidate.tau)], 0.25 * seconds)
            chosen = confirmations[-1] if is_good(confirmations[-1]) else None
    return Search(
        preset=options.preset,
        precision=generator.precision,
        metric=metric,
        budget=budget,
        searched=searched,
        confirmations=confirmations,
        chosen=chosen,
    )
