"""Help in sections, with what most people need first."""

from collections import Counter
from collections.abc import Callable
from enum import Enum
from typing import Any

import click

Callback = Callable[..., None]
Decorator = Callable[[Callback], Callback]

_GIVEN_ONCE = (
    *("--input", "--sources", "--targets", "--samples", "--references", "--output", "--target-lang"),
    *("--field", "--target-field", "--reference-field", "--output-field"),
)


class Section(Enum):
    """The sections of a command's help, in order. A plain `click.option` is listed in the first."""

    COMMON = "Common options"
    SPEECH = "Speech"
    FILES = "Files"
    LIMITS = "Limits"
    BEAMS = "Beam search and scores"
    SAMPLING = "Sampling"
    RULES = "Rules for the output"
    DRAFTING = "Drafting"
    PRESETS = "Presets"
    MODEL = "The model"
    HARDWARE = "Hardware and batching"

    def option(self, *names: str, **settings: Any) -> Decorator:
        """Return a `click.option` that is listed in this section."""
        return click.option(*names, cls=_Option, section=self, **settings)


class _Option(click.Option):
    def __init__(self, *arguments: Any, section: Section, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.section = section


class Command(click.Command):
    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        """Of a repeated flag, the last counts. That is refused where work or a file would be left out."""
        _, _, given = self.make_parser(context).parse_args(list(args))
        for flag, count in Counter(given).items():
            if count > 1 and flag.opts[-1] in _GIVEN_ONCE:
                raise click.UsageError(f"{flag.opts[-1]} takes one value. Run the command for each.", context)
        return super().parse_args(context, args)

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        options = [each for each in self.get_params(context) if isinstance(each, click.Option)]
        for section in Section:
            own = [option for option in options if getattr(option, "section", Section.COMMON) is section]
            if rows := [row for option in own if (row := option.get_help_record(context))]:
                with formatter.section(section.value):
                    formatter.write_dl(rows)
