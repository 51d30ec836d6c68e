"""Flags that several commands share, gathered into the objects that the library takes."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import click

from blockdraft.engines.names import BACKENDS
from blockdraft.files.input_file import FORMATS, UNITS, InputFile
from blockdraft.options import DRAFTERS, Options, overridden

if TYPE_CHECKING:
    from blockdraft.generator import Generator

Command = Callable[..., None]

_DEFAULTS = Options()


@dataclass(frozen=True)
class Loader:
    flags: dict[str, Any]

    def __call__(self, model: Any) -> "Generator":
        from blockdraft.generator import Generator  # too slow to import for `--help`

        return Generator.load(model, **self.flags)


task_flag = click.option("--task", metavar="NAME", help="Take the prefix and rules of this checkpoint task.")
prefix_flag = click.option("--prefix", metavar="TEXT", help="Put this text before every input.")
engine_dir_flag = click.option(
    "--engine-dir", metavar="FOLDER", help="For TensorRT engines.  [default: in the bundle]"
)
input_flag = partial(
    click.option, "-i", "--input", "input_path", type=click.Path(allow_dash=True), metavar="FILE"
)

_READING = [
    click.option("--field", metavar="NAME", help="The field or column that holds the text."),
    click.option("--encoding", metavar="NAME", help="Such as cp1252.  [default: UTF-8 or UTF-16]"),
    click.option("--format", "layout", type=click.Choice(FORMATS), help="[default: by the file's name]"),
    click.option("--unit", type=click.Choice(UNITS), help="One input of plain text.  [default: line]"),
]
_RAY = [
    click.option("--replicas", type=click.IntRange(min=1), help="Run this many copies of the model on Ray."),
    click.option(
        "--ray-address", metavar="ADDRESS", help="Of a cluster, or auto.  [default: start Ray here]"
    ),
]
_SEARCHING = [
    click.option("--drafter", type=click.Choice(DRAFTERS), help="Where drafts come from.  [default: auto]"),
    click.option("--block-size", type=int, help="Drafted tokens a pass.  [default: adaptive]"),
    click.option("--beta", type=int, help="Accept drafts among the BETA best tokens.  [default: 1, exact]"),
    click.option(
        "--tau", type=float, help=f"...if within TAU of the best logit.  [default: {_DEFAULTS.tau}]"
    ),
    click.option("--preset", metavar="NAME", help="Take beta and tau from a preset that `calibrate` stored."),
    click.option(
        "--num-beams",
        "--beam-size",
        "--beams",
        metavar="N|auto",
        type=lambda text: text if text == "auto" else click.INT(text),
        help="Beam search; auto takes the checkpoint's count.  [default: 1, greedy]",
    ),
    click.option("--length-penalty", type=float, help="For beams.  [default: the checkpoint's]"),
    click.option(
        "--early-stopping",
        type=click.Choice(["true", "false", "never"], case_sensitive=False),
        callback=lambda context, flag, text: {"true": True, "false": False}.get(text, text),
        help="For beams.  [default: the checkpoint's]",
    ),
    click.option("--num-hypotheses", type=int, help="The N best beams, or N samples, with their scores."),
    click.option("--temperature", type=float, help="Sample, if above 0.  [default: 0]"),
    click.option("--do-sample", "--sample", is_flag=True, hidden=True),
    click.option("--top-k", type=int, help="Sample from the K likeliest tokens.  [default: all]"),
    click.option("--top-p", type=float, help="...that hold this much of the probability.  [default: 1]"),
    click.option("--seed", type=int, help="For sampling.  [default: random]"),
    click.option("--target-prefix", metavar="TEXT", help="The output starts with this text."),
    click.option("--no-repeat-ngram-size", type=int, help="0 is off.  [default: the checkpoint's]"),
    click.option("--repetition-penalty", type=float, help="1 is off.  [default: the checkpoint's]"),
    click.option("--bad-word", metavar="TEXT", multiple=True, help="Never write this. Repeat it for more."),
    click.option("--logprobs", is_flag=True, help="Add token_logprobs and score to each result."),
    click.option("--max-new-tokens", type=int, help="Counts the final EOS.  [default: the checkpoint's]"),
    click.option("--min-new-tokens", type=int, help="[default: the checkpoint's]"),
    click.option("--split-sentences", is_flag=True, help="Decode each sentence of an input by itself."),
    click.option("--protect", is_flag=True, help="Keep placeholders, tags, URLs and emoji unchanged."),
]
_RUNNING = [
    click.option("--top-logprobs", type=int, help="With log-probabilities, add the N best tokens."),
    click.option("--source-lang", metavar="CODE", help="For multilingual models; `info` lists the codes."),
    click.option("--target-lang", metavar="CODE", help="For multilingual models."),
    click.option("--truncate", is_flag=True, help="Cut a source that is over the model's limit."),
    click.option("--pretokenized", is_flag=True, help="fairseq: text is, and stays, split into words."),
    click.option("--batch-size", type=int, help="The most inputs to decode together."),
    click.option(
        "--batch-tokens", type=int, help=f"InputFile tokens a batch.  [default: {_DEFAULTS.batch_tokens}]"
    ),
    click.option("--backend", type=click.Choice(BACKENDS), default="auto", show_default=True),
    click.option(
        "--precision",
        type=click.Choice(["fp32", "fp16", "int8", "int8-qdq"]),
        help="[default: fp32; on a GPU, fp16]",
    ),
    engine_dir_flag,
    click.option("--threads", type=click.IntRange(min=1), help="[default: the cores available]"),
]


def decoding_flags(*, searching: bool = True, **defaults: Any) -> Callable[[Command], Command]:
    """Give a command `options`, and `load`, which opens a model as the flags ask."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def gather(**flags: Any) -> None:
            values = {field.name: flags.pop(field.name, None) for field in fields(Options)}
            # These two are the loader's, so that a server's default and a job's settings name them once.
            flags |= {name: values.pop(name) for name in ("task", "prefix")}
            given = {name: value for name, value in values.items() if value is not None}
            loading = ("backend", "precision", "threads", "task", "prefix", "engine_dir")
            load = Loader({name: flags.pop(name, None) for name in loading})
            command(options=overridden(Options(**defaults), given), load=load, **flags)

        return _with_flags(gather, _SEARCHING * searching + _RUNNING)

    return decorate


def reading_flags(command: Command) -> Command:
    """Give a command `reading`: a `InputFile` whose path is still to be set."""

    @wraps(command)
    def gather(**flags: Any) -> None:
        given = [flags.pop(name) for name in ("field", "encoding", "layout", "unit")]
        command(reading=InputFile("-", *given), **flags)

    return _with_flags(gather, _READING)


def ray_flags(command: Command) -> Command:
    @wraps(command)
    def check(**flags: Any) -> None:
        if flags["ray_address"] and not flags["replicas"]:
            raise click.UsageError("--ray-address needs --replicas. Say how many copies of the model to run.")
        command(**flags)

    return _with_flags(check, _RAY)


def paired_source(reading: InputFile, path: str | None, field: str | None) -> InputFile | None:
    """Targets or references: a file of their own, or another field of the sources' file."""
    if path is None and field is None:
        return None
    if path is None and reading.is_stream:
        raise click.UsageError("Two fields cannot be read from one stream. Save it to a file.")
    if path is None:
        return InputFile(reading.path, field, reading.encoding, reading.format, reading.unit)
    if field is not None:
        return InputFile(path, field, reading.encoding)
    return InputFile(path, None, reading.encoding, "text" if reading.format == "text" else None, reading.unit)


def _with_flags(command: Command, flags: list[Any]) -> Command:
    for flag in reversed(flags):
        flag(command)
    return command
