"""FP16 and INT8 graphs without a user's samples: as calibrated before, or tried on built-in text."""

import logging

from msgspec.structs import replace

from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import GPU_INT8, Calibration, Manifest, Tuning
from blockdraft.bundle.staging import Staging
from blockdraft.engines.rows import Source
from blockdraft.errors import CheckpointError
from blockdraft.export.checks.parity import SAMPLES, sample_options
from blockdraft.export.graphs.graph import Numerics
from blockdraft.export.graphs.writing import Writers, write_graphs
from blockdraft.export.precision.instrumented import Example, decoded_examples
from blockdraft.export.precision.ranges import highest_peak
from blockdraft.export.precision.sensitivity import sensitive_sites
from blockdraft.generator import Generator
from blockdraft.options import Options

logger = logging.getLogger(__name__)

_REPEATS = 8  # The samples are repeated to make a source of about 400 tokens.
_OUTPUT_TOKENS = 24
CONVOLUTIONS = ("encoder.convolution.0", "encoder.convolution.1")


def with_low_precisions(
    manifest: Manifest, precisions: list[str], writers: Writers, staging: Staging
) -> Manifest:
    """Stage the low precisions beside the FP32 graphs, which `manifest` must have staged already."""
    tunings, graphs = dict(manifest.calibration.tunings), dict(manifest.precisions)
    wanted = [name for name in precisions if name != "fp32"] + [GPU_INT8] * (
        "int8" in precisions and GPU_INT8 in tunings
    )
    if not wanted:
        return manifest
    examples = _examples(Bundle(staging.folder, manifest), is_long="fp16" in wanted)
    for precision in wanted:
        logger.info("Writing %s", precision)
        if precision == "int8" and manifest.speech:  # Only real speech would show what else is sensitive.
            tunings.setdefault(precision, Tuning(unquantised=CONVOLUTIONS))
        if precision == "int8" and precision not in tunings:
            found = sensitive_sites(writers, Numerics(precision), examples[: len(SAMPLES)], staging.folder)
            tunings[precision] = Tuning(unquantised=found)
        graphs[precision] = write_graphs(
            staging, writers, Numerics(precision, tunings.get(precision, Tuning()))
        )
    manifest = replace(
        manifest, precisions=graphs, calibration=replace(manifest.calibration, tunings=tunings)
    )
    if "fp16" in wanted and not (peak := highest_peak(Bundle(staging.folder, manifest), examples)).is_safe:
        raise CheckpointError(
            f"{manifest.origin.name} may overflow in FP16: {peak}. Export it in fp32, then let "
            "`blockdraft calibrate --precision fp16` find what must stay in FP32."
        )
    return manifest


def _examples(bundle: Bundle, *, is_long: bool) -> list[Example]:
    if (manifest := bundle.manifest).speech:
        return [
            (Source.of_probe(probe.source_ids, manifest), probe.decoder_ids) for probe in manifest.probes[:1]
        ]
    texts = [*SAMPLES, *[" ".join(SAMPLES * _REPEATS)] * is_long]
    with Generator(
        Bundle(bundle.folder, replace(manifest, calibration=Calibration())), backend="cpu"
    ) as generator:
        options = sample_options(manifest, Options(max_new_tokens=_OUTPUT_TOKENS))
        return decoded_examples(generator, texts, options)
