import click

from blockdraft.cli.flags import checkpoint_flag


@click.command()
@click.argument("bundle")
@checkpoint_flag
def upgrade(bundle: str, checkpoint: str | None) -> None:
    """Give a bundle from an early release the features that it lacks. Its drafter and calibration are kept.

    \b
    blockdraft upgrade en-de
    """
    from blockdraft.export import upgrade_bundle  # This imports torch.

    upgrade_bundle(bundle, checkpoint)
