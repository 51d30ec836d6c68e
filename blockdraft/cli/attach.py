import logging

import click

logger = logging.getLogger(__name__)


@click.command()
@click.argument("bundle")
@click.argument("drafter")
def attach(bundle: str, drafter: str) -> None:
    """Replace a bundle's drafter.

    DRAFTER is a smaller checkpoint, a fairseq drafter, a trained drafter's safetensors file, a bundle that
    holds a trained drafter, or `none`.

    \b
    blockdraft attach en-de google-t5/t5-small
    """
    from blockdraft.export import attach_drafter  # This imports torch.

    attach_drafter(bundle, drafter)
    logger.info("Wrote %s", bundle)
