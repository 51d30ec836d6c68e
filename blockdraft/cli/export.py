import click

from blockdraft.cli.flags import prefix_flag, task_flag


@click.command()
@click.argument("checkpoint")
@click.option("-o", "--output", "bundle", required=True, metavar="BUNDLE", help="The folder to write.")
@task_flag
@prefix_flag
@click.option("--precision", default="fp32", show_default=True)
@click.option("--max-source-tokens", type=int, help="The source limit.  [default: the checkpoint's]")
def export(
    checkpoint: str,
    bundle: str,
    task: str | None,
    prefix: str | None,
    precision: str,
    max_source_tokens: int | None,
) -> None:
    """Turn a Hugging Face Hub id or a checkpoint folder into a bundle.

    \b
    blockdraft export google-t5/t5-small --task translation_en_to_de -o en-de
    """
    from blockdraft.export import export_bundle  # imports torch

    export_bundle(
        checkpoint, bundle, task=task, prefix=prefix, precision=precision, max_source_tokens=max_source_tokens
    )
