"""Flags that several commands share, gathered into the objects that the library takes."""

import os
from collections.abc import Collection
from dataclasses import dataclass, fields
from functools import wraps
from typing import TYPE_CHECKING, Any, get_args

import click

from blockdraft.cli.help import Callback, Decorator, Section
from blockdraft.engines.names import BACKENDS
from blockdraft.errors import FileError, as_flag
from blockdraft.files.input_file import FORMATS, UNITS, InputFile
from blockdraft.options import DRAFTERS, MAX_COUNT, MAX_THREADS, SPEECH_OPTIONS, Options, overridden

if TYPE_CHECKING:
    from blockdraft.generator import Generator

PRECISIONS = ("fp32", "fp16", "int8", "int8-qdq")

# Each field of `Options` and each argument of `Generator.load` has a flag. `{}` stands for its default.
_HELP = {
    Section.COMMON: {
        "task": "Use the prefix and rules of this task of the checkpoint, such as translation_en_to_de.",
        "source_lang": "Translate from this language. `blockdraft info` lists the model's languages.",
        "target_lang": "Translate into this language. For a model with tasks, this chooses the task.",
        "raw": "Give the input to the model as it is, and return its own output, with no retry or repair.",
        "strict": "Fail any input whose result would carry a warning.",
        "split_sentences": "Decode each sentence of an input by itself. A translator does so by default.",
        "protect": "Keep placeholders, tags, URLs and emoji unchanged. A translator does so by default.",
        "truncate": "Cut a source that is over the model's limit. Otherwise a summariser reads it in parts.",
    },
    Section.SPEECH: {
        "language": "Take the speech to be in this language, such as de. By default, it is detected.",
        "translate": "Write English, whatever language is spoken.",
        "prompt": "Tell the model names and terms that may be spoken, spelt as you want them.",
        "word_timestamps": "Time each word, and tighten each segment to its words.",
    },
    Section.BEAMS: {
        "num_beams": "Search with N beams, or with the checkpoint's number. By default, decoding is greedy.",
        "length_penalty": "Divide a beam's score by its length to this power, instead of the checkpoint's.",
        "early_stopping": "Choose when finished beams end the search, as in transformers.",
        "num_hypotheses": "Give this many of the best beams, or this many samples, with their scores.",
        "logprobs": "Add each token's log-probability, and their sum, to each result.",
        "top_logprobs": "Add this many of the likeliest tokens to each log-probability.",
    },
    Section.SAMPLING: {
        "temperature": "Draw each token at random at this temperature. The default of 0 does not sample.",
        "top_k": "Sample only from this many of the likeliest tokens.",
        "top_p": "Sample only from the likeliest tokens that together hold this much of the probability.",
        "seed": "Draw the same samples on every run that has this seed.",
    },
    Section.RULES: {
        "max_new_tokens": "Write at most this many tokens, counting EOS. The checkpoint sets the default.",
        "min_new_tokens": "Write at least this many tokens. The checkpoint sets the default.",
        "target_prefix": "Start each output with this text.",
        "bad_word": "Never write this word or phrase. Repeat the flag to ban several.",
        "no_repeat_ngram_size": "Never repeat a run of this many tokens. 0 turns the checkpoint's rule off.",
        "repetition_penalty": "Penalise repeated tokens by this factor. 1 turns the checkpoint's rule off.",
    },
    Section.DRAFTING: {
        "drafter": "Choose where drafts come from. The default, auto, combines them. Beams are not drafted.",
        "block_size": "Verify at most this many drafted tokens in a pass. By default, the number adapts.",
        "beta": "Accept a drafted token among this many of the model's best. Above 1, the output changes.",
        "tau": "Let --beta accept a token only if its logit is this near the best. The default is {}.",
        "preset": "Use the beta and tau that `blockdraft calibrate` stored under this name.",
    },
    Section.MODEL: {
        "prefix": "Put this text before every input, in place of a task's prefix.",
        "pretokenized": "Take and give text that is split into words. This is only for fairseq models.",
    },
    Section.HARDWARE: {
        "backend": "Run on this backend. The default, auto, prefers TensorRT, then CUDA, then the CPU.",
        "precision": "Run in this precision. The default is fp32 on a CPU and fp16 on a GPU.",
        "threads": "Use this many threads. The default is the number of physical cores available.",
        "batch_size": "Decode at most this many inputs together. The default is {}.",
        "batch_tokens": "Limit a batch's rows times its longest source to this. The default is {}.",
        "device_index": "Use this one of the visible GPUs. The default is the first, which is 0.",
        "engine_dir": "Keep TensorRT engines in this folder instead of in the bundle.",
    },
}
# Any other flag takes its type from the field of `Options`.
_PARSING: dict[str, dict[str, Any]] = {
    "drafter": {"type": click.Choice(DRAFTERS)},
    "num_beams": {"type": lambda text: text if text == "auto" else click.INT(text), "metavar": "N|auto"},
    "early_stopping": {
        "type": click.Choice(["true", "false", "never"], case_sensitive=False),
        "callback": lambda context, flag, text: {"true": True, "false": False}.get(text, text),
    },
    "bad_word": {"multiple": True},
    "backend": {"type": click.Choice(BACKENDS), "default": "auto"},
    "precision": {"type": click.Choice(PRECISIONS)},
    "threads": {"type": click.IntRange(1, MAX_THREADS)},
    "device_index": {"type": click.IntRange(0, MAX_COUNT), "default": 0},
    "engine_dir": {"metavar": "FOLDER"},
}
_SECTIONS = {name: section for section, sentences in _HELP.items() for name in sentences}
_TYPES = {field.name: (get_args(field.type) or [field.type])[0] for field in fields(Options)}
# The task and prefix go to the loader, so that a server's defaults and a job's settings name them once.
_LOADING = ("backend", "precision", "threads", "task", "prefix", "engine_dir", "device_index")
_ON_FOR_TRANSLATORS = ("split_sentences", "protect")
_SCORING = ("task", "source_lang", "target_lang", "strict", "truncate", "top_logprobs")

_READING = [
    Section.FILES.option("--field", metavar="NAME", help="Read the text from this field or column."),
    Section.FILES.option(
        "--unit",
        type=click.Choice(UNITS),
        help="Say what one input of plain text is. The default is a line, but wrapped text is refused.",
    ),
    Section.FILES.option(
        "--format", type=click.Choice(FORMATS), help="Read the file in this format, whatever its name."
    ),
    Section.FILES.option(
        "--encoding", metavar="NAME", help="Read this encoding, such as cp1252, instead of UTF-8 or UTF-16."
    ),
]
_RAY = [
    Section.HARDWARE.option(
        "--replicas", type=click.IntRange(1, MAX_COUNT), help="Run this many copies of the model on Ray."
    ),
    Section.HARDWARE.option(
        "--ray-address", help="Join the Ray cluster at this address, or at auto, instead of starting one."
    ),
]


@dataclass(frozen=True)
class Loader:
    """Calling it opens a model as the flags ask."""

    flags: dict[str, Any]

    def __call__(self, model: Any) -> "Generator":
        from blockdraft.generator import Generator  # This is too slow to import for `--help`.

        return Generator.load(model, **self.flags)


def shared_flags(*names: str, **defaults: Any) -> Decorator:
    """Give a command the flags of these options, each as an argument of its own."""
    flags = []
    for name in names:
        section, kind = _SECTIONS[name], _TYPES.get(name)
        sentence = _HELP[section][name].format(defaults.get(name, getattr(Options, name, None)))
        parsing = _PARSING.get(name) or ({"is_flag": True} if kind is bool else {"type": kind})
        flag = as_flag(name)
        if name in _ON_FOR_TRANSLATORS:
            flag, parsing = f"{flag}/{as_flag(f'no_{name}')}", {"default": None}
        flags.append(section.option(flag, help=sentence, **parsing))
    return lambda command: _with_flags(command, flags)


task_flag, prefix_flag = shared_flags("task"), shared_flags("prefix")
checkpoint_flag = Section.MODEL.option(
    "--checkpoint",
    metavar="PATH",
    help="Find the bundle's checkpoint here, if it has moved.",
)
limit_flag = Section.FILES.option(
    "--limit",
    type=click.IntRange(1, MAX_COUNT),
    help="Use only this many inputs, from the start of the file.",
)
target_field_flag = Section.FILES.option(
    "--target-field", metavar="NAME", help="Read the targets from this field of --targets or else --sources."
)


def not_files(context: click.Context, argument: click.Parameter, texts: tuple[str, ...]) -> tuple[str, ...]:
    for text in texts:
        if text == "-" or InputFile(text).names_a_file:
            raise click.UsageError(
                f"{text} looks like a file. Read it with -i, or to use these very words, pipe them to -i -."
            )
    return texts


texts_argument = click.argument("texts", nargs=-1, metavar="[TEXT]...", callback=not_files)


def input_flag(**settings: Any) -> Decorator:
    path = click.Path(allow_dash=True)
    return click.option("-i", "--input", "input_path", type=path, metavar="FILE", **settings)


def require_input(path: str | None) -> None:
    """Report a mistyped path before the model is loaded, which decides whether it is text or speech."""
    if path and path != "-" and not os.path.exists(path):  # noqa: PTH110
        raise FileError(f"Cannot read {path}: there is no such file or folder. Check the path.")


def decoding_flags(
    *, searching: bool = True, without: Collection[str] = SPEECH_OPTIONS, **defaults: Any
) -> Decorator:
    """Give a command the arguments `options` and `load`. One that only scores is not `searching`."""
    names = list(_SECTIONS) if searching else [*_SCORING, *_HELP[Section.MODEL], *_HELP[Section.HARDWARE]]
    names = [name for name in names if name not in without]

    def decorate(command: Callback) -> Callback:
        @wraps(command)
        def gather(**flags: Any) -> None:
            values = {name: flags.pop(name) for name in names}
            load = Loader({name: values.pop(name, None) for name in _LOADING})
            given = {name: value for name, value in values.items() if value is not None}
            command(options=overridden(Options(**defaults), given), load=load, **flags)

        return shared_flags(*names, **defaults)(gather)

    return decorate


def reading_flags(command: Callback) -> Callback:
    """Give a command the argument `reading`, an `InputFile` whose path is still to be set."""

    @wraps(command)
    def gather(**flags: Any) -> None:
        given = {name: flags.pop(name) for name in ("field", "encoding", "format", "unit")}
        command(reading=InputFile("-", **given), **flags)

    return _with_flags(gather, _READING)


def ray_flags(command: Callback) -> Callback:
    @wraps(command)
    def check(**flags: Any) -> None:
        if flags["ray_address"] and not flags["replicas"]:
            raise click.UsageError("--ray-address needs --replicas. Say how many copies of the model to run.")
        if flags["replicas"] and click.get_current_context().params["device_index"]:
            raise click.UsageError("Ray gives each of the --replicas its GPU. Leave out --device-index.")
        command(**flags)

    return _with_flags(check, _RAY)


def paired_source(reading: InputFile, path: str | None, field: str | None) -> InputFile | None:
    """Return where targets or references are: in a file of their own, or in another field of the sources."""
    if path is None and field is None:
        return None
    if path is None and reading.is_stream:
        raise click.UsageError("Two fields cannot be read from one stream. Save it to a file.")
    if path is None:
        return InputFile(reading.path, field, reading.encoding, reading.format, reading.unit)
    if field is not None:
        return InputFile(path, field, reading.encoding)
    return InputFile(path, None, reading.encoding, "text" if reading.format == "text" else None, reading.unit)


def _with_flags(command: Callback, flags: list[Decorator]) -> Callback:
    for flag in reversed(flags):
        flag(command)
    return command
