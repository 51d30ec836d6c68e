"""Help in sections, with what most people need first."""

from collections.abc import Callable
from enum import Enum
from typing import Any

import click

Callback = Callable[..., None]
Decorator = Callable[[Callback], Callback]


class Section(Enum):
    """The sections of a command's help, in order. A plain `click.option` is listed in the first."""

    COMMON = "Common options"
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
    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        options = [each for each in self.get_params(context) if isinstance(each, click.Option)]
        for section in Section:
            own = [option for option in options if getattr(option, "section", Section.COMMON) is section]
            if rows := [row for option in own if (row := option.get_help_record(context))]:
                with formatter.section(section.value):
                    formatter.write_dl(rows)
