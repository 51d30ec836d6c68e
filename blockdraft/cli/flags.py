"""Flags that several commands share, gathered into the objects that the library takes."""

from collections.abc import Callable
from dataclasses import fields
from functools import partial, wraps
from typing import Any

import click

from blockdraft.engines.backends import BACKENDS
from blockdraft.runtime.generator import Generator
from blockdraft.runtime.options import DRAFTERS, Options

Command = Callable[..., None]
Loader = Callable[[Any], Generator]

_DEFAULTS = Options()

task_flag = click.option("--task", metavar="NAME", help="Take the prefix and rules of this checkpoint task.")
prefix_flag = click.option("--prefix", metavar="TEXT", help="Put this text before every input.")
engine_dir_flag = click.option(
    "--engine-dir", metavar="FOLDER", help="For TensorRT engines.  [default: in the bundle]"
)
input_flag = partial(
    click.option, "-i", "--input", "input_path", type=click.Path(allow_dash=True), metavar="FILE"
)

_DECODING = [
    click.option("--drafter", type=click.Choice(DRAFTERS), help="Where drafts come from.  [default: auto]"),
    click.option("--block-size", type=int, help="Drafted tokens a pass.  [default: adaptive]"),
    click.option("--beta", type=int, help="Accept drafts among the BETA best tokens.  [default: 1, exact]"),
    click.option(
        "--tau", type=float, help=f"...if within TAU of the best logit.  [default: {_DEFAULTS.tau}]"
    ),
    click.option("--preset", metavar="NAME", help="Take beta and tau from a preset that `calibrate` stored."),
    click.option("--max-new-tokens", type=int, help="Counts the final EOS.  [default: the checkpoint's]"),
    click.option("--min-new-tokens", type=int, help="[default: the checkpoint's]"),
    click.option("--source-lang", metavar="CODE", help="For multilingual models; `info` lists the codes."),
    click.option("--target-lang", metavar="CODE", help="Likewise."),
    click.option("--truncate", is_flag=True, help="Cut a source that is over the model's limit."),
    click.option("--pretokenized", is_flag=True, help="fairseq: text is, and stays, split into words."),
    click.option("--batch-size", type=int, help="The most inputs to decode together."),
    click.option(
        "--batch-tokens", type=int, help=f"Source tokens a batch.  [default: {_DEFAULTS.batch_tokens}]"
    ),
    click.option("--backend", type=click.Choice(BACKENDS), default="auto", show_default=True),
    click.option(
        "--precision",
        type=click.Choice(["fp32", "fp16", "int8", "int8-qdq"]),
        help="[default: fp32; on a GPU, fp16]",
    ),
    engine_dir_flag,
    click.option("--threads", type=click.IntRange(min=1), help="[default: the cores available]"),
    # Asking for these is refused with a reason, rather than as an unknown flag.
    click.option("--num-beams", "--beam-size", "--beams", type=int, hidden=True),
    click.option("--do-sample", "--sample", is_flag=True, hidden=True),
    click.option("--temperature", type=float, hidden=True),
    click.option("--top-k", "--top-p", "cutoff", hidden=True),
]


def decoding_flags(**defaults: Any) -> Callable[[Command], Command]:
    """Give a command `options`, and `load`, which opens a model as the flags ask."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def gather(**flags: Any) -> None:
            flags["do_sample"] |= flags.pop("cutoff") is not None
            given = {it.name: value for it in fields(Options) if (value := flags.pop(it.name)) is not None}
            loading = ("backend", "precision", "threads", "task", "prefix", "engine_dir")
            load = partial(Generator.load, **{name: flags.pop(name, None) for name in loading})
            command(options=Options(**defaults | given), load=load, **flags)

        for flag in reversed(_DECODING):
            flag(gather)
        return gather

    return decorate
