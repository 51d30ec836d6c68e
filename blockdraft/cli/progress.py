import sys
from collections.abc import Iterable
from typing import TypeVar

import click

Item = TypeVar("Item")


def with_progress(items: list[Item]) -> Iterable[Item]:
    with click.progressbar(items, file=sys.stderr, hidden=not sys.stderr.isatty(), show_pos=True) as bar:
        yield from bar
