import click


@click.command()
@click.argument("bundle")
@click.option("--checkpoint", help="The bundle's checkpoint, if it has moved since the export.")
def upgrade(bundle: str, checkpoint: str | None) -> None:
    """Give a bundle from an early release the features that it lacks. Its drafter and calibration are kept.

    \b
    blockdraft upgrade en-de
    """
    from blockdraft.export import upgrade_bundle  # imports torch

    upgrade_bundle(bundle, checkpoint)
