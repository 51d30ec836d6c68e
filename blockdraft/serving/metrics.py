"""Prometheus metrics. None holds a user's text."""

import logging
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from blockdraft.text.answer import Answer
from blockdraft.text.notices import Kind

logger = logging.getLogger(__name__)

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
            return Histogram(f"blockdraft_{name}", meaning, buckets=buckets, registry=registry)

        self.requests = Counter(
            "blockdraft_requests", "By outcome; 499 is a client that left.", ["status"], registry=registry
        )
        self.tokens = Counter("blockdraft_generated_tokens", "With each final EOS.", registry=registry)
        self._warnings = Counter("blockdraft_warnings", "Of answers, by kind.", ["kind"], registry=registry)
        self._warned = dict.fromkeys(get_args(Kind), 0)
        for kind in self._warned:
            self._warnings.labels(kind)
        self.billed = Counter(
            "blockdraft_billed_characters", "Of the sources translated for DeepL clients.", registry=registry
        )
        self.open_requests = Gauge(
            "blockdraft_open_requests", "Being read, waiting or running.", registry=registry
        )
        self.open_inputs = Gauge("blockdraft_open_inputs", "Of the open requests.", registry=registry)
        self.latency = histogram("request_seconds", "Of requests that succeeded.")
        self.batch_size = histogram(
            "batch_size", "Rows in each verifier pass.", (1, 2, 4, 8, 16, 32, 64, 128)
        )
        self._queue = histogram("queue_seconds", "From a request's arrival until an input joins the batch.")
        self._first_token = histogram(
            "first_token_seconds", "From a request's arrival to an input's first token."
        )
        self._tokens_per_pass = histogram(
            "tokens_per_pass", "The mean for each input.", (1, 1.5, 2, 3, 4, 6, 8, 12, 16)
        )

    def count_warnings(self, answer: Answer) -> None:
        """Some clients drop warnings, so the operator is told of them. Their messages quote users' text.

        A line is logged each time that a count doubles, so that no client can flood the log.
        """
        for kind in answer.warnings().values():
            self._warnings.labels(kind).inc()
            self._warned[kind] += 1
            if self._warned[kind].bit_count() == 1:
                logger.warning("Warnings of the kind %s so far: %d.", kind, self._warned[kind])

    def observe(self, answer: Answer, arrived: float) -> None:
        """A beam search is counted once, by its best hypothesis."""
        requests = {request for decoding in answer.decodings for request in decoding.requests}
        if not answer.rank and (started := [request for request in requests if request.first_token_at]):
            self.tokens.inc(tokens := sum(request.hypothesis(0).generated for request in started))
            self._queue.observe(min(request.started_at for request in started) - arrived)
            self._first_token.observe(min(request.first_token_at for request in started) - arrived)
            self._tokens_per_pass.observe(tokens / sum(request.verifier_passes for request in started))
