"""How close a precision's output is to the baseline's, and to the references."""

from dataclasses import dataclass, replace
from itertools import starmap
from operator import eq
from statistics import mean

from blockdraft.bundle.manifest import Tuning
from blockdraft.calibration.findings import Fidelity
from blockdraft.calibration.quality import METRICS
from blockdraft.calibration.samples import Sample, for_seconds
from blockdraft.errors import CalibrationError
from blockdraft.export.precision.instrumented import Example, as_example, heard_example
from blockdraft.generator import Generator
from blockdraft.options import Options
from blockdraft.results import Result, Transcript
from blockdraft.runtime.scoring import Scorer
from blockdraft.timing import decode

_GROUP_CHARACTERS = 2000  # This much text is decoded between checks of the deadline.
_GROUP_RECORDINGS = 4
_MAX_SAMPLES = 500


@dataclass(frozen=True)
class Baseline:
    precision: str
    samples: list[Sample]
    results: list[Result]
    examples: list[Example]

    @classmethod
    def decode(
        cls, generator: Generator, samples: list[Sample], options: Options, seconds: float
    ) -> "Baseline":
        size = max(1, round(_GROUP_CHARACTERS / mean(len(sample.source) for sample in samples)))
        size = _GROUP_RECORDINGS if generator.bundle.manifest.speech else size
        results: list[Result] = []
        samples = samples[:_MAX_SAMPLES]
        for start in for_seconds(range(0, len(samples), size), seconds):
            results += decode(generator, [sample.input for sample in samples[start : start + size]], options)
        if error := next((result.error for result in results if result.error), None):
            raise CalibrationError(f"A sample failed in {generator.precision}. {error}")
        samples = samples[: len(results)]
        examples = [
            heard_example(generator, sample.audio, result, options)
            if sample.audio is not None and isinstance(result, Transcript)
            else as_example(generator.prompter.build(sample.source, options), result)
            for sample, result in zip(samples, results, strict=True)
        ]
        return cls(generator.precision, samples, results, examples)

    @property
    def references(self) -> list[str]:
        """Return the user's references, or else the baseline's own output."""
        pairs = zip(self.samples, self.results, strict=True)
        return [result.text if sample.reference is None else sample.reference for sample, result in pairs]


def forced_choices(generator: Generator, examples: list[Example]) -> list[int]:
    """Return the best token at each position of each example, with teacher forcing and no rules."""
    scores = starmap(Scorer(generator).score, examples)
    return [token for scored in scores for token in scored.best_ids[:, 0].tolist()]


def measure_fidelity(
    generator: Generator,
    baseline: Baseline,
    choices: list[int],
    metrics: list[str],
    options: Options,
    seconds: float,
) -> Fidelity:
    """Compare a precision with the baseline, whose `forced_choices` for the first examples are `choices`."""
    inputs, results, ours = [sample.input for sample in baseline.samples], baseline.results, choices
    if generator.precision != baseline.precision:
        results, ours, examples = list(decode(generator, inputs, options)), [], iter(baseline.examples)
        while len(ours) < len(choices):
            ours += forced_choices(generator, [next(examples)])
    plain = replace(options, drafter="none")
    alone = [decode(generator, [each], plain)[0].token_ids for each in for_seconds(inputs, seconds)]
    ids, outputs = [result.token_ids for result in results], [result.text for result in results]
    tuning = generator.bundle.manifest.calibration.tunings.get(generator.precision, Tuning())
    return Fidelity(
        precision=generator.precision,
        samples=len(inputs),
        token_agreement=mean(map(eq, ours, choices)),
        same_outputs=mean(map(eq, ids, (result.token_ids for result in baseline.results))),
        steady_samples=len(alone),
        steady_outputs=mean(map(eq, alone, ids)),
        scores={name: METRICS[name](outputs, baseline.references) for name in metrics},
        fp32_sites=tuning.fp32_sites,
        unquantised=tuning.unquantised,
    )
