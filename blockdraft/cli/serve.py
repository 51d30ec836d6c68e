from typing import Any

import click

from blockdraft.cli.flags import Loader, decoding_flags, ray_flags
from blockdraft.cli.help import Command, Decorator, Section
from blockdraft.errors import as_flag
from blockdraft.options import Options
from blockdraft.serving.settings import BATCH_SIZE, Settings


def _limit(name: str, sentence: str) -> Decorator:
    default = getattr(Settings, name)
    return Section.LIMITS.option(as_flag(name), default=default, show_default=True, help=sentence)


@click.command(cls=Command)
@click.argument("bundle")
@click.option("--host", default="127.0.0.1", show_default=True, help="Listen on this address.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="Listen on this port."
)
@click.option("--name", help="Give the model this name in the API, instead of its folder's.")
@_limit("max_requests", "Answer 429 when this many requests are open.")
@_limit("max_queued_inputs", "Answer 429 when the open requests would have more inputs than this.")
@_limit("max_inputs", "Refuse a request that has more inputs than this.")
@_limit("max_body_bytes", "Refuse a request whose body has more bytes than this.")
@_limit("max_tokens", "Refuse a request that asks for more tokens than this.")
@_limit("timeout", "Answer 504 when a request has taken this many seconds.")
@decoding_flags(batch_size=BATCH_SIZE)
@ray_flags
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

    The decoding flags set each request's defaults. Set BLOCKDRAFT_API_KEY to require a key.

    \b
    blockdraft serve en-de --port 8000
    """
    from blockdraft.extras import require_extra

    require_extra("serve", *["ray"] * bool(replicas))
    from blockdraft.serving.server import Server, listen
    from blockdraft.serving.service import Service

    settings = Settings(options=options, **limits)
    with listen(host, port) as listener:  # A busy port is refused before the model is loaded.
        if not replicas:
            with load(bundle) as generator:
                Server(Service(generator, settings)).serve_on(listener)
            return
        port = listener.getsockname()[1]
    from blockdraft.serving.ray_cluster import Replica, cluster
    from blockdraft.serving.ray_serve import serve_replicas

    with cluster(ray_address):
        serve_replicas(Replica(bundle, **load.flags), settings, replicas, host, port)
