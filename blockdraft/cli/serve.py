from contextlib import closing
from pathlib import Path
from typing import Any

import click

from blockdraft.cli.flags import Loader, decoding_flags, ray_flags
from blockdraft.cli.help import Command, Decorator, Section
from blockdraft.errors import as_flag
from blockdraft.files.output import check_destination
from blockdraft.options import Options
from blockdraft.serving.settings import BATCH_SIZE, Settings


def _limit(name: str, sentence: str) -> Decorator:
    default = getattr(Settings, name)
    return Section.LIMITS.option(as_flag(name), default=default, show_default=True, help=sentence)


@click.command(cls=Command)
@click.argument("bundles", nargs=-1, required=True, metavar="BUNDLE...")
@click.option("--host", default="127.0.0.1", show_default=True, help="Listen on this address.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="Listen on this port."
)
@click.option(
    "--name", "names", multiple=True, help="Call the model this, not as its folder. Give one for each."
)
@click.option("--allow-host", multiple=True, metavar="NAME", help="Answer to this public domain name too.")
@click.option(
    "--allow-origin", multiple=True, metavar="URL", help="Let web pages of this origin call the API."
)
@click.option(
    "--request-log", metavar="FILE", help="Append a line of JSON for each request to this file, or -."
)
@_limit("max_requests", "Answer 429 when this many requests are open.")
@_limit("max_queued_inputs", "Answer 429 when the open requests would have more inputs than this.")
@_limit("max_inputs", "Refuse a request that has more inputs than this.")
@_limit("max_body_bytes", "Refuse a request whose body has more bytes than this.")
@_limit("max_upload_bytes", "Refuse an upload of audio that has more bytes than this.")
@_limit("max_audio_seconds", "Refuse a recording that lasts longer than this.")
@_limit("max_tokens", "Write at most this many tokens for a source, whatever a request allows.")
@_limit("timeout", "Answer 504 when a request has taken this many seconds, plus its recording's length.")
@decoding_flags(without=("translate", "word_timestamps"), batch_size=BATCH_SIZE)
@ray_flags
def serve(
    bundles: tuple[str, ...],
    names: tuple[str, ...],
    host: str,
    port: int,
    replicas: int | None,
    ray_address: str | None,
    options: Options,
    load: Loader,
    request_log: str | None,
    allow_host: tuple[str, ...],
    **limits: Any,
) -> None:
    """Serve OpenAI, DeepL, Hugging Face and KServe clients, and a page to try the models.

    The decoding flags set each request's defaults. Set BLOCKDRAFT_API_KEY to require a key. SIGHUP loads
    the bundles that have changed, and no request is lost.

    \b
    blockdraft serve en-de --port 8000
    blockdraft serve en-de en-fr de-en summariser openai/whisper-small
    """
    from blockdraft.extras import require_extra

    require_extra("serve", *["ray"] * bool(replicas))
    if len(names) not in (0, len(bundles)):
        raise click.UsageError("Give --name once for each bundle, in their order, or not at all.")
    if replicas and request_log == "-":
        raise click.UsageError("Replicas cannot log to standard output. Give --request-log a file.")
    if request_log not in (None, "-"):
        check_destination(request_log := str(Path(str(request_log)).absolute()), [])
    settings = Settings(options=options, request_log=request_log, allow_host=(host, *allow_host), **limits)
    models = [
        {"model": bundle, "name": name, **load.flags}
        for bundle, name in zip(bundles, names or [None] * len(bundles), strict=True)
    ]
    from blockdraft.serving.models import ModelSource
    from blockdraft.serving.server import Hangups, Server, listen
    from blockdraft.serving.service import Service

    # A busy port is refused before any model is loaded.
    with Hangups().handled() as hangups, listen(host, port) as listener:
        if not replicas:
            with closing(Service([ModelSource(**model) for model in models], settings)) as service:
                Server(service, hangups).serve_on(listener)
            return
        from blockdraft.serving.ray_cluster import Replica, cluster
        from blockdraft.serving.ray_serve import serve_replicas

        with cluster(ray_address):
            port = listener.getsockname()[1]
            listener.close()  # The port was held until now, since a starting cluster takes many free ones.
            serve_replicas([Replica(**model) for model in models], settings, replicas, (host, port), hangups)
