import click


@click.command()
@click.argument("bundle")
@click.option("--checkpoint", help="[default: the one that the bundle was exported from]")
def upgrade(bundle: str, checkpoint: str | None) -> None:
    """Bring a bundle to the current format. Its drafter and calibration are kept.

    \b
    blockdraft upgrade en-de
    """
    from blockdraft.export import upgrade_bundle  # imports torch

    upgrade_bundle(bundle, checkpoint)
