from collections.abc import Callable
from dataclasses import fields
from typing import Any

import click

from blockdraft.cli.flags import Command, Loader, decoding_flags, prefix_flag, ray_flags, task_flag
from blockdraft.options import Options
from blockdraft.serving.settings import BATCH_SIZE, Settings

_DEFAULTS = {field.name: field.default for field in fields(Settings)}


def _limit(name: str, meaning: str) -> Callable[[Command], Command]:
    return click.option(
        f"--{name.replace('_', '-')}", default=_DEFAULTS[name], show_default=True, help=meaning
    )


@click.command()
@click.argument("bundle")
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True)
@click.option("--name", help="The model's name in the API.  [default: the bundle's]")
@_limit("max_requests", "Open at once. More get 429.")
@_limit("max_queued_inputs", "Of all open requests. More get 429.")
@_limit("max_inputs", "Of one request.")
@_limit("max_body_bytes", "Of one request.")
@_limit("max_tokens", "The most that a request may ask for.")
@_limit("timeout", "Seconds for a request.")
@ray_flags
@task_flag
@prefix_flag
@decoding_flags(batch_size=BATCH_SIZE)
def serve(
    bundle: str,
    host: str,
    port: int,
    replicas: int | None,
    ray_address: str | None,
    options: Options,
    load: Loader,
    **limits: Any,
) -> None:
    """Serve OpenAI, DeepL, Hugging Face and KServe clients, and a page to try the model.

    Decoding flags set the defaults. Set BLOCKDRAFT_API_KEY to require a key.

    \b
    blockdraft serve en-de --port 8000
    """
    from blockdraft.extras import require_extra

    require_extra("serve", *["ray"] * bool(replicas))
    from blockdraft.serving.server import Server, listen
    from blockdraft.serving.service import Service

    settings = Settings(options=options, **limits)
    with listen(host, port) as listener:  # before the model is loaded, so that a busy port is refused at once
        if not replicas:
            with load(bundle) as generator:
                Server(Service(generator, settings)).serve_on(listener)
            return
        port = listener.getsockname()[1]
    from blockdraft.serving.ray_cluster import Replica, cluster
    from blockdraft.serving.ray_serve import serve_replicas

    with cluster(ray_address):
        serve_replicas(Replica(bundle, **load.flags), settings, replicas, host, port)
