"""Run the routes on Ray Serve, with one whole model in each replica."""

import logging
import time
from contextlib import suppress
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayError

from blockdraft.errors import BlockdraftError, EngineError, summarise
from blockdraft.serving.app import create_app
from blockdraft.serving.ray_cluster import Replica
from blockdraft.serving.service import Service
from blockdraft.serving.settings import Settings

logger = logging.getLogger(__name__)

APPLICATION = "blockdraft"

_SPARE_REQUESTS = 8  # Ray passes on more than a replica's limit, so the replica itself refuses, with 429.


@serve.ingress()
class Model:
    def __init__(self, replica: Replica, settings: Settings) -> None:
        self._service = Service(replica.load(), settings)
        self._service.warm_up()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._service)

    def check_health(self) -> None:
        """Ray replaces a replica that raises."""
        if self._service.state == "failed":
            raise EngineError("Decoding has failed.")


def application(replica: Replica, settings: Settings | None = None, replicas: int = 2) -> Any:
    settings = settings or Settings()
    deployment = serve.deployment(
        Model,
        num_replicas=replicas,
        ray_actor_options=replica.resources(),
        max_ongoing_requests=settings.max_requests + _SPARE_REQUESTS,
        max_queued_requests=settings.max_requests * replicas,
        graceful_shutdown_timeout_s=settings.timeout,
        health_check_period_s=2,
        logging_config={"enable_access_log": False},  # A URL can hold a user's text.
    )
    return deployment.bind(replica, settings)


def serve_replicas(replica: Replica, settings: Settings, replicas: int, host: str, port: int) -> None:
    """Serve until interrupted, and then let the replicas drain."""
    try:
        serve.start(http_options={"host": host, "port": port}, logging_config={"enable_access_log": False})
    except (RayError, TimeoutError) as error:
        raise BlockdraftError(
            f"Ray Serve did not start: {summarise(error)}. Check --port and the machine's load."
        ) from error
    try:
        try:
            serve.run(application(replica.placed(replicas), settings, replicas), name=APPLICATION)
        except RuntimeError as error:
            raise BlockdraftError(
                f"The replicas did not start: {str(error).strip().splitlines()[-1]}"
            ) from error
        logger.info("Serving %d replicas at http://%s:%d", replicas, host, port)
        with suppress(KeyboardInterrupt):
            while True:
                time.sleep(60)
    finally:
        serve.delete(APPLICATION)
