"""Prometheus metrics. None holds a user's text."""

import logging
import math
from collections import Counter as Tally
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.registry import Collector

from blockdraft.serving.request_log import Entry
from blockdraft.text.answer import Answer
from blockdraft.text.notices import Kind

logger = logging.getLogger(__name__)

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class ModelMetrics(NamedTuple):
    tokens: Counter
    billed: Counter
    audio: Counter
    latency: Histogram
    batch_size: Histogram
    queue: Histogram
    first_token: Histogram
    tokens_per_pass: Histogram


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"blockdraft_{name}", meaning, ["model", *labels], registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
            return Histogram(f"blockdraft_{name}", meaning, ["model"], buckets=buckets, registry=registry)

        self.requests = counter("requests", "By outcome; 499 is a client that left.", "status")
        self.reloads = counter("reloads", "By outcome.", "outcome")
        self._warnings, self._logged = counter("warnings", "Of answers, by kind.", "kind"), Tally[str]()
        self.open_requests = Gauge(
            "blockdraft_open_requests", "Being read, waiting or running.", registry=registry
        )
        self.open_inputs = Gauge("blockdraft_open_inputs", "Of the open requests.", registry=registry)
        self._families = ModelMetrics(
            counter("generated_tokens", "With each final EOS."),
            counter("billed_characters", "Of the sources translated for DeepL clients."),
            counter("audio_seconds", "Of the recordings that were transcribed."),
            histogram("request_seconds", "Of requests that succeeded."),
            histogram("batch_size", "Rows in each verifier pass.", (1, 2, 4, 8, 16, 32, 64, 128)),
            histogram("queue_seconds", "From a request's arrival until an input joins the batch."),
            histogram("first_token_seconds", "From a request's arrival to an input's first token."),
            histogram("tokens_per_pass", "The mean for each input.", (1, 1.5, 2, 3, 4, 6, 8, 12, 16)),
        )
        self.of = cache(self._of)

    def observe(self, answer: Answer, arrived: float, entry: Entry) -> None:
        """Add a finished answer to the metrics and to its request's entry. A beam search counts once."""
        requests = {request for decoding in answer.decodings for request in decoding.requests}
        if answer.rank or not (started := [request for request in requests if request.first_token_at]):
            return
        self.record(
            entry,
            tokens=sum(request.hypothesis(0).generated for request in started),
            passes=sum(request.verifier_passes for request in started),
            queued=min(request.started_at for request in started) - arrived,
            first=min(request.first_token_at for request in started) - arrived,
        )

    def record(self, entry: Entry, *, tokens: int, passes: int, queued: float, first: float) -> None:
        """Add one input. It joined the batch and had its first token so many seconds after it arrived."""
        own = self.of(entry.model)
        own.tokens.inc(tokens)
        own.queue.observe(queued)
        own.first_token.observe(first)
        own.tokens_per_pass.observe(tokens / passes)
        entry.queue_seconds = min(round(queued, 4), entry.queue_seconds or math.inf)
        entry.first_token_seconds = min(round(first, 4), entry.first_token_seconds or math.inf)

    def count(self, entry: Entry) -> None:
        """Count a request that has ended. Some clients drop warnings, so the operator is told of them."""
        self.requests.labels(entry.model or "", entry.status).inc()
        if entry.status == 200:
            self.of(entry.model).latency.observe(entry.seconds)
        for kind, count in entry.warnings.items():
            self._warnings.labels(entry.model, kind).inc(count)
            self.log_rarely(f"Warnings of the kind {kind}", count)

    def log_rarely(self, event: str, count: int = 1) -> None:
        """Log a count only when it has doubled, so that no client can flood the log."""
        self._logged[event] = total = self._logged[event] + count
        if total.bit_length() > (total - count).bit_length():
            logger.warning("%s so far: %d.", event, total)

    def _of(self, model: str) -> ModelMetrics:
        for kind in get_args(Kind):
            self._warnings.labels(model, kind)
        return ModelMetrics._make(family.labels(model) for family in self._families)


class Totals(Collector):
    """The metrics summed over the models, for a client that may not learn their names."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry

    def collect(self) -> Iterator[Metric]:
        for family in self._registry.collect():
            totals: dict[tuple[str, tuple[tuple[str, str], ...]], float] = {}
            for sample in family.samples:
                key = sample.name, tuple(pair for pair in sample.labels.items() if pair[0] != "model")
                totals[key] = totals.get(key, 0) + sample.value
            family.samples = []
            for (name, labels), total in totals.items():
                if not name.endswith("_created"):  # Times cannot be summed.
                    family.add_sample(name, dict(labels), total)
            yield family
