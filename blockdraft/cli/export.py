import logging
from functools import partial
from pathlib import Path
from typing import Any

import click

from blockdraft.cli.advice import after_export
from blockdraft.cli.flags import prefix_flag, task_flag

logger = logging.getLogger(__name__)

_file_flag = partial(click.option, type=click.Path(exists=True, dir_okay=False, path_type=Path))


@click.command()
@click.argument("checkpoint")
@click.option("-o", "--output", "destination", required=True, metavar="BUNDLE", help="The folder to write.")
@task_flag
@prefix_flag
@click.option(
    "--purpose",
    metavar="PURPOSE",
    help="What the model is for: translation, a pair as in translation:en-de, summarisation or other.  "
    "[default: inferred]",
)
@click.option(
    "--precision", default="fp32", show_default=True, help="The precisions to write: any of fp32,fp16,int8."
)
@click.option("--drafter", metavar="CHECKPOINT", help="A drafter to attach, such as a smaller sibling.")
@click.option("--max-source-tokens", type=int, help="The longest source to accept.  [default: the model's]")
@click.option("--base", metavar="CHECKPOINT", help="A LoRA adapter's base.  [default: the one that it names]")
@_file_flag("--source-dict", help="A fairseq model's source dictionary.  [default: beside the checkpoint]")
@_file_flag("--target-dict", help="Its target dictionary.  [default: --source-dict, or beside it]")
@_file_flag("--bpe-codes", help="Its BPE codes.  [default: beside the checkpoint]")
@click.option("--source-lang", metavar="CODE", help="Its source language.  [default: the checkpoint's]")
@click.option("--target-lang", metavar="CODE", help="Its target language.  [default: the checkpoint's]")
def export(**flags: Any) -> None:
    """Turn a Hugging Face Hub id, a checkpoint or LoRA folder, or a fairseq .pt file into a bundle.

    \b
    blockdraft export google-t5/t5-small --task translation_en_to_de -o en-de
    blockdraft export my-lora --purpose translation:en-fi -o tuned
    blockdraft export verifier.pt --drafter drafter.pt -o paper
    """
    from blockdraft.export import FairseqText, export_bundle  # imports torch

    text = FairseqText(**{name: flags.pop(name) for name in vars(FairseqText())})
    bundle = export_bundle(fairseq_text=text, **flags)
    for line in after_export(flags["destination"], bundle.manifest):
        logger.info("%s", line)
