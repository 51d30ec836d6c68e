"""Writing low-precision graphs that suit the user's samples."""

import logging
import time

from blockdraft.bundle.manifest import GPU_INT8, Tuning
from blockdraft.bundle.staging import Staging
from blockdraft.calibration.samples import for_seconds
from blockdraft.engines.rows import Source
from blockdraft.export.graphs.graph import CACHE, INPUT_PEAK, OUTPUT_PEAK, Numerics
from blockdraft.export.graphs.writing import Writers
from blockdraft.export.precision.instrumented import Example, open_instrumented
from blockdraft.export.precision.low_precision import CONVOLUTIONS
from blockdraft.export.precision.ranges import SAFE_PEAK
from blockdraft.export.precision.sensitivity import sensitive_sites

logger = logging.getLogger(__name__)

_CACHED = (".self.qkv", ".key", ".value")  # the sites whose output goes into a KV cache
_SENSITIVITY_TOKENS = 320  # Each trial runs on this many tokens of source, output and padding.
_MAX_SOURCE_TOKENS, _MAX_OUTPUT_TOKENS = 96, 48  # Each example in a trial is cut to these lengths.

Peaks = dict[str, tuple[float, float]]  # the highest input and output of each site


def tune(
    precisions: list[str], writers: Writers, examples: list[Example], staging: Staging, seconds: float
) -> dict[str, Tuning]:
    """Return a tuning for each low precision. Each search that this takes may run for `seconds`."""
    tunings, always = {}, () if examples[0][0].features is None else CONVOLUTIONS
    if {"fp16", GPU_INT8}.intersection(precisions):
        logger.info("Recording activation ranges")
    for precision in precisions:
        peaks = (
            {} if precision == "int8" else record_peaks(writers, precision, examples, staging, seconds / 3)
        )
        scales = {site: peak for site, (peak, _) in peaks.items()} if precision == GPU_INT8 else {}
        unquantised: tuple[str, ...] = ()
        if precision != "fp16":
            logger.info("Looking for layers that are too sensitive for %s", precision)
            numerics = Numerics(precision, Tuning(unquantised=always, peaks=scales))
            batch, deadline = _small_batch(examples), time.monotonic() + seconds
            unquantised = (*always, *sensitive_sites(writers, numerics, batch, staging.folder, deadline))
        tunings[precision] = Tuning(fp32_sites=overflowing(peaks), unquantised=unquantised, peaks=scales)
    return tunings


def record_peaks(
    writers: Writers, precision: str, examples: list[Example], staging: Staging, seconds: float
) -> Peaks:
    """Record each site's peaks in FP32, starting with the longest sources."""
    highest: dict[str, float] = {}
    numerics = Numerics(
        "fp16" if precision == "fp16" else "fp32", instrument="ranges"
    )  # FP16 rescales some sites
    with open_instrumented(writers, numerics, staging.folder) as (encoder, decoder):
        for example in for_seconds(sorted(examples, key=lambda pair: -pair[0].length), seconds, min_items=2):
            encoded = encoder.run([example], {})
            for name, value in (encoded | decoder.run([example], encoded)).items():
                if name.endswith((INPUT_PEAK, OUTPUT_PEAK)):
                    highest[name] = max(highest.get(name, 0), float(value))
    sites = [name.removesuffix(INPUT_PEAK) for name in highest if name.endswith(INPUT_PEAK)]
    return {site: (highest[site + INPUT_PEAK], highest[site + OUTPUT_PEAK]) for site in sites}


def overflowing(peaks: Peaks) -> tuple[str, ...]:
    cache = any(site.endswith(_CACHED) and peak >= SAFE_PEAK for site, (_, peak) in peaks.items())
    return (*(site for site, pair in peaks.items() if max(pair) >= SAFE_PEAK), *[CACHE] * cache)


def _small_batch(examples: list[Example]) -> list[Example]:
    if examples[0][0].features is not None:  # A window cannot be cut, so the one with most speech serves.
        return [max(examples, key=lambda example: len(example[1]))]
    chosen: list[Example] = []
    for source, tokens in examples:
        ids = source.ids[:-1][:_MAX_SOURCE_TOKENS] + source.ids[-1:]
        chosen.append((Source.of_ids(ids), tokens[:_MAX_OUTPUT_TOKENS]))
        width = max(source.length for source, _ in chosen) + max(len(tokens) for _, tokens in chosen)
        if len(chosen) * width > _SENSITIVITY_TOKENS:
            return chosen[:-1]
    return chosen
