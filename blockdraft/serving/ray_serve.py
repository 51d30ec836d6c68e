"""Run the routes on Ray Serve, with every model whole in each replica."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayError

from blockdraft.errors import BlockdraftError, EngineError, summarise
from blockdraft.serving.app import create_app
from blockdraft.serving.models import named
from blockdraft.serving.ray_cluster import Replica
from blockdraft.serving.server import Hangups
from blockdraft.serving.service import Service
from blockdraft.serving.settings import Settings

logger = logging.getLogger(__name__)

APPLICATION = "blockdraft"

_SPARE_REQUESTS = 8  # Ray passes on more than a replica's limit, so the replica itself refuses, with 429.


@serve.ingress()
class Model:
    def __init__(self, models: list[Replica], settings: Settings) -> None:
        self._service = Service([replace(each, threads=each.threads or 1) for each in models], settings)
        self._service.warm_up()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._service)

    async def reload(self) -> list[str]:
        return await self._service.reload()

    def check_health(self) -> None:
        """Ray replaces a replica that raises."""
        if self._service.state == "failed":
            raise EngineError("Decoding has failed.")


def application(
    replica: Replica | Sequence[Replica], settings: Settings | None = None, replicas: int = 2
) -> Any:
    """Several models share each replica, with the threads and the backend's resources of the first."""
    settings, models = settings or Settings(), [replica] if isinstance(replica, Replica) else list(replica)
    deployment = serve.deployment(
        Model,
        num_replicas=replicas,
        ray_actor_options=models[0].resources(),
        max_ongoing_requests=settings.max_requests + _SPARE_REQUESTS,
        max_queued_requests=settings.max_requests * replicas,
        graceful_shutdown_timeout_s=settings.longest_request,
        health_check_period_s=2,
        logging_config={"enable_access_log": False},  # A URL can hold a user's text.
    )
    return deployment.bind(models, settings)


def serve_replicas(
    models: list[Replica], settings: Settings, replicas: int, address: tuple[str, int], hangups: Hangups
) -> None:
    """Serve until interrupted, and then let the replicas drain."""
    host, port = address
    # Names are fixed here, so that a replica which starts later has the same, wherever a link points by then.
    models = [
        replace(model.placed(replicas), name=name) for model, name in zip(models, named(models), strict=True)
    ]
    try:
        serve.start(http_options={"host": host, "port": port}, logging_config={"enable_access_log": False})
    except (RayError, TimeoutError) as error:
        cause = getattr(error, "cause", error)  # Ray wraps what its proxy raised.
        raise BlockdraftError(
            f"Ray Serve did not start: {summarise(cause)}. Check --port and the machine's load."
        ) from error
    try:
        try:
            handle = serve.run(application(models, settings, replicas), name=APPLICATION)
        except RuntimeError as error:
            raise BlockdraftError(
                f"The replicas did not start: {str(error).strip().splitlines()[-1]}"
            ) from error
        logger.info("Serving %d replicas at http://%s:%d", replicas, host, port)
        with suppress(KeyboardInterrupt):
            while True:
                time.sleep(0.1)
                for line in _reload(handle) if hangups.take() else ():
                    logger.warning("%s", line)
    finally:
        deadline = time.monotonic() + settings.longest_request
        while time.monotonic() < deadline:
            with suppress(TimeoutError):  # Each call waits only a minute for the replicas to drain.
                serve.delete(APPLICATION)
                break


def _reload(handle: Any) -> list[str]:
    """Reload every replica, and return each thing that any of them says, once."""
    # A handle reports its first use, and warns of busy replicas. Neither matters to a broadcast.
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    lines: list[str] = []
    for said in handle.broadcast("reload").results(return_exceptions=True):
        has_failed = isinstance(said, BaseException)
        lines += [f"A replica did not reload: {summarise(said)}."] if has_failed else said
    return list(dict.fromkeys(lines))
