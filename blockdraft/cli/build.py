from functools import partial
from typing import Any

import click

from blockdraft.cli.flags import PRECISIONS, shared_flags
from blockdraft.cli.help import Command, Section
from blockdraft.engines.names import GRAPH_FORMS, MODULES
from blockdraft.options import MAX_COUNT

_limit = partial(Section.LIMITS.option, type=click.IntRange(max=MAX_COUNT))


@click.command(cls=Command)
@click.argument("bundle")
@click.option("--backend", type=click.Choice(list(MODULES)), help="Choose a TensorRT, if both are installed.")
@click.option("--precision", type=click.Choice(PRECISIONS), help="Build in this precision instead of fp16.")
@click.option(
    "--graphs",
    type=click.Choice(list(GRAPH_FORMS)),
    help="Start from graphs of this form. Each is plainer than the one before, and is tried if that fails.",
)
@_limit("--max-batch-size", help="Make room for this many inputs at once. The default is 8.")
@_limit("--max-source-tokens", help="Make room for sources this long. The default is the bundle's limit.")
@_limit("--max-block-size", help="Make room for this many drafted tokens in a pass. The default is 31.")
@_limit("--max-new-tokens", help="Make room for outputs this long. The default is the checkpoint's limit.")
@_limit("--max-beams", help="Make room for this many beams. The default is the checkpoint's, and at least 4.")
@shared_flags("device_index", "engine_dir")
def build(**flags: Any) -> None:
    """Compile a bundle's graphs into TensorRT engines. Those that are up to date are skipped.

    \b
    blockdraft build en-de --backend tensorrt
    """
    from blockdraft.engines.tensorrt.build import build_engines

    build_engines(**flags)
