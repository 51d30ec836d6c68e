"""Checking a GPU backend, at load, against the answers that export stored."""

import logging
from itertools import accumulate, pairwise

import numpy as np

from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import GPU_INT8, Manifest, Probe
from blockdraft.engines.base import Engine
from blockdraft.engines.gpu.engine import Gpu
from blockdraft.engines.rows import Head, Row, Source, Tree
from blockdraft.errors import EngineError

logger = logging.getLogger(__name__)

# The likeliest shapes, each three times: it is run, captured, and then replayed.
_BLOCKS = (1, 1, 1, 2, 2, 2, 5, 5, 5)
PROBE_TOKENS = sum(_BLOCKS)
_TOLERANCES = {"fp32": 0.01, "fp16": 0.1, GPU_INT8: 1.0}  # These bound a log-probability's mean error.
_CANDIDATES, _MIN_AGREEMENT = 4, 0.8  # The stored token must be among the best at this share of positions.


def check_probes(verifier: Engine, bundle: Bundle, gpu: Gpu, backend: str, precision: str) -> None:
    if not bundle.manifest.probes:
        logger.warning(
            "The bundle has no probes to check this GPU's answers by. Run: %s", bundle.upgrade_command
        )
        return
    if (fault := _first_fault(verifier, bundle, gpu, precision)) is None:
        return
    gpu.device.synchronise()
    gpu.graphs.clear()
    gpu.graphs.captures = False
    if _first_fault(verifier, bundle, gpu, precision):
        plainer = f"Try plainer graphs with `{gpu.plainer_build}`, or use" if gpu.plainer_build else "Use"
        raise EngineError(
            f"The {backend} backend gives wrong answers in {precision} on {gpu.device.name}: on the "
            f"bundle's probes, {fault}. {plainer} another --backend or --precision. Please report this with "
            "the output of `blockdraft report`."
        )
    logger.warning("Decoding goes on without CUDA graphs, which is slower. With them, %s.", fault)


def _first_fault(verifier: Engine, bundle: Bundle, gpu: Gpu, precision: str) -> str | None:
    limits = gpu.limits
    probes = [probe for probe in bundle.manifest.probes if len(probe.source_ids) <= limits.max_source_tokens]
    for batch in [*([probe] for probe in probes), probes[: min(2, limits.max_batch_size)]]:
        try:
            error, agreement = _decode(verifier, bundle.manifest, batch, limits.max_new_tokens)
        finally:
            verifier.reset()
        if not error <= _TOLERANCES[precision]:  # NaN fails too
            return f"log-probabilities are off by {error:.2g}"
        if agreement < _MIN_AGREEMENT:
            return f"only {agreement:.0%} of the tokens are right"
    return None


def _decode(
    verifier: Engine, manifest: Manifest, probes: list[Probe], max_tokens: int
) -> tuple[float, float]:
    """Score the stored outputs, and return the mean error and the agreement."""
    rows = {Row(Source.of_probe(probe.source_ids, manifest)): probe for probe in probes}
    verifier.encode(list(rows))
    length, errors, hits = min(max_tokens, *(len(probe.decoder_ids) for probe in probes)), [], []
    for start, stop in pairwise(sorted({min(end, length) for end in accumulate(_BLOCKS, initial=0)})):
        trees = {row: Tree.chain(probe.decoder_ids[start:stop]) for row, probe in rows.items()}
        for row, probe in rows.items():
            trees[row].named = [[token] for token in probe.best_ids[start:stop]]
        for row, scores in verifier.score(trees, Head(logprobs=True)).items():
            assert scores.named_logits is not None
            assert scores.log_sum_exp is not None
            logprobs = np.hstack([scores.named_logits, scores.best_scores[:, :1]]) - scores.log_sum_exp
            errors += np.abs(logprobs.T - rows[row].logprobs[start:stop]).max(0).tolist()
            hits += (scores.best_ids[:, :_CANDIDATES] == trees[row].named).any(1).tolist()
            verifier.keep(row, [stop - start - 1])
    return float(np.mean(errors)), float(np.mean(hits))
