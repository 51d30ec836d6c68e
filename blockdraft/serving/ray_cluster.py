"""Join a Ray cluster, and work out what one whole model needs from it."""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray

from blockdraft.engines.names import CPU_BACKENDS
from blockdraft.engines.threads import available_threads
from blockdraft.errors import BlockdraftError, summarise
from blockdraft.serving.models import ModelSource


class Replica(ModelSource):
    """`model` and `engine_dir` must be at the same paths on every node."""

    def expected_precision(self) -> str:
        return self.precision or ("fp16" if self.resources()["num_gpus"] else "fp32")

    def resources(self) -> dict[str, Any]:
        """Return what to ask Ray for. A replica sees a GPU only if it asks, so `auto` runs on the CPU."""
        return {"num_cpus": self.threads or 1, "num_gpus": int(self.backend not in ("auto", *CPU_BACKENDS))}

    def placed(self, count: int) -> "Replica":
        """Check that `count` replicas fit, and return one with absolute paths and its share of the CPUs."""
        self.bundle()
        available = ray.cluster_resources()
        share = min(int(available.get("CPU", 1)) // count, available_threads())
        placed = replace(
            self,
            model=str(Path(self.model).absolute()) if Path(self.model).exists() else self.model,
            engine_dir=self.engine_dir and str(Path(self.engine_dir).resolve()),
            threads=self.threads or max(share, 1),
        )
        for name, each in placed.resources().items():
            if each * count > (have := available.get(kind := name[4:7].upper(), 0)):
                raise BlockdraftError(
                    f"{count} replicas need {each * count} {kind}s, and Ray has {have:g}. "
                    "Lower --replicas or --threads."
                )
        return placed


@contextmanager
def cluster(address: str | None) -> Iterator[None]:
    """Join the cluster at this address, or without one, start an instance on the loopback interface."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # Ray Serve kills a proxy that takes three times 5 s to start, as one does on a busy machine.
    os.environ.setdefault("RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "30")
    local: dict[str, Any] = {} if address else {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address or "local", logging_level=logging.ERROR, log_to_driver=False, **local)
    except (ConnectionError, ValueError) as error:
        raise BlockdraftError(f"Cannot reach Ray: {summarise(error)}. Check --ray-address.") from error
    signal.signal(signal.SIGTERM, on_terminate)  # Ray's own handler would abort without draining.
    try:
        yield
    finally:
        ray.shutdown()
