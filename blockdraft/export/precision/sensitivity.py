"""Finding the matrix products that are too sensitive for INT8, by what they do to the model's output."""

import heapq
import logging
import math
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from blockdraft.bundle import contract
from blockdraft.export.graphs.graph import Numerics
from blockdraft.export.graphs.writing import Writers
from blockdraft.export.precision.instrumented import Example, InstrumentedGraph, open_instrumented

logger = logging.getLogger(__name__)

TOLERANCE = 0.004  # KL divergence in nats a token, from one site
_MIN_HALVINGS = 24  # These run even past the deadline, and single out the worst few of 150 sites.


def sensitive_sites(
    writers: Writers, numerics: Numerics, examples: list[Example], scratch: Path, deadline: float = math.inf
) -> tuple[str, ...]:
    """Bisect groups of sites, highest KL divergence first. Groups left at the deadline are judged as one."""
    with open_instrumented(writers, replace(numerics, instrument="switches"), scratch) as (encoder, decoder):
        divergence, found = _Divergence(encoder, decoder, examples), []
        groups = [(-divergence(sites), sites) for sites in (encoder.switches, decoder.switches)]
        heapq.heapify(groups)
        halvings = 0
        while groups and -groups[0][0] > TOLERANCE:
            loss, sites = heapq.heappop(groups)
            logger.debug("%.4f from %s to %s", -loss, sites[0], sites[-1])
            if len(sites) == 1 or (halvings >= _MIN_HALVINGS and time.monotonic() > deadline):
                # Many harmless sites add up to about the tolerance, so a group is allowed twice that.
                found += sites if len(sites) == 1 or -loss > 2 * TOLERANCE else []
                continue
            halvings += 1
            for half in (sites[: len(sites) // 2], sites[len(sites) // 2 :]):
                heapq.heappush(groups, (-divergence(half), half))
    return tuple(sorted(found))


class _Divergence:
    """How far quantising some sites, and no others, moves the next-token distribution."""

    def __init__(
        self, encoder: InstrumentedGraph, decoder: InstrumentedGraph, examples: list[Example]
    ) -> None:
        self._encoder, self._decoder, self._examples = encoder, decoder, examples
        self._off = dict.fromkeys(encoder.switches + decoder.switches, np.array(False))
        self._encoded = encoder.run(examples, self._off)
        self._reference = self._log_probs([])

    def __call__(self, sites: list[str]) -> float:
        divergence = self._reference.exp() * (self._reference - self._log_probs(sites))
        return float(divergence.sum(-1).mean().nan_to_num(math.inf))

    def _log_probs(self, sites: list[str]) -> torch.Tensor:
        switches, encoded = self._off | dict.fromkeys(sites, np.array(True)), self._encoded
        if not set(sites).isdisjoint(self._encoder.switches):
            encoded = self._encoder.run(self._examples, switches)
        logits = self._decoder.run(self._examples, switches | encoded)[contract.LOGITS]
        unpadded = [row[: len(tokens)] for row, (_, tokens) in zip(logits, self._examples, strict=True)]
        return torch.from_numpy(np.concatenate(unpadded)).log_softmax(-1)
