import logging
from functools import partial
from pathlib import Path
from typing import Any

import click

from blockdraft.cli.advice import after_export
from blockdraft.cli.flags import prefix_flag, task_flag
from blockdraft.cli.help import Command, Section

logger = logging.getLogger(__name__)

_file_flag = partial(Section.FILES.option, type=click.Path(exists=True, dir_okay=False, path_type=Path))
_code_flag = partial(Section.MODEL.option, metavar="CODE")


@click.command(cls=Command)
@click.argument("checkpoint")
@click.option("-o", "--output", "destination", required=True, metavar="BUNDLE", help="Write this folder.")
@click.option("--overwrite", is_flag=True, help="Allow -o to replace a bundle of another model or task.")
@task_flag
@click.option(
    "--purpose",
    help="Say what the model is for: translation, a pair as in translation:en-de, summarisation or other. "
    "By default, this is inferred.",
)
@click.option("--precision", default="fp32", help="Write any of fp32,fp16,int8. The default is fp32.")
@click.option("--drafter", metavar="CHECKPOINT", help="Attach this drafter, such as a smaller sibling.")
@prefix_flag
@Section.MODEL.option("--revision", help="Take this branch, tag or commit of a Hub id, instead of main.")
@Section.MODEL.option("--max-source-tokens", type=int, help="Use this source limit, not the checkpoint's.")
@Section.MODEL.option(
    "--base", metavar="CHECKPOINT", help="Merge a LoRA adapter into this, not its own base."
)
@_code_flag("--source-lang", help="Name a fairseq model's source language, if its checkpoint does not.")
@_code_flag("--target-lang", help="Name a fairseq model's target language, if its checkpoint does not.")
@_file_flag("--source-dict", help="Read a fairseq model's source dictionary here, not beside the checkpoint.")
@_file_flag("--target-dict", help="Read its target dictionary here. The default is --source-dict, if given.")
@_file_flag("--bpe-codes", help="Read its BPE codes here, not beside the checkpoint.")
def export(**flags: Any) -> None:
    """Turn a checkpoint into a bundle.

    CHECKPOINT is a Hugging Face Hub id, the folder of a model or a LoRA adapter, or a fairseq .pt file.

    \b
    blockdraft export google-t5/t5-small --task translation_en_to_de -o en-de
    blockdraft export my-lora --purpose translation:en-fi -o tuned
    blockdraft export verifier.pt --drafter drafter.pt -o paper
    """
    from blockdraft.export import FairseqText, export_bundle  # This imports torch.

    text = FairseqText(**{name: flags.pop(name) for name in vars(FairseqText())})
    bundle = export_bundle(fairseq_text=text, **flags)
    for line in after_export(flags["destination"], bundle.manifest):
        logger.info("%s", line)
