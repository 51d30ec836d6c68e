"""The `blockdraft` command. Results go to standard output, messages to standard error."""

import logging
import os
import signal
import sys
from typing import Any

import click

from blockdraft.cli.attach import attach
from blockdraft.cli.bench import bench
from blockdraft.cli.build import build
from blockdraft.cli.calibrate import calibrate
from blockdraft.cli.check import check
from blockdraft.cli.export import export
from blockdraft.cli.generate import generate
from blockdraft.cli.info import info
from blockdraft.cli.report import report
from blockdraft.cli.score import score
from blockdraft.cli.serve import serve
from blockdraft.cli.train import train
from blockdraft.cli.transcribe import transcribe
from blockdraft.cli.upgrade import upgrade
from blockdraft.errors import BlockdraftError, OptionError, as_flag, worded

_SECTIONS: dict[str, list[click.Command]] = {
    "Use a model": [generate, transcribe, serve, score],
    "Make a bundle": [export, info, check, upgrade],
    "Make it faster": [bench, train, attach, calibrate, build],
    "Report a fault": [report],
}


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            click.echo(record.getMessage(), err=True)
        except OSError:  # Nobody reads the messages any more, which is no reason to stop the work.
            _to_null(sys.stderr.fileno())


def _to_null(descriptor: int) -> None:
    os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    os.set_inheritable(descriptor, True)


class _Commands(click.Group):
    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(str(each.name), each.get_short_help_str(200)) for each in commands])
        click.Command.format_options(self, context, formatter)

    def invoke(self, context: click.Context) -> Any:
        # A file that took the number of a closed stream would get whatever is written to that stream.
        for descriptor, stream in enumerate((sys.stdin, sys.stdout, sys.stderr)):
            if stream is None:
                _to_null(descriptor)
        sys.stderr = sys.stderr or os.fdopen(2, "w")
        logger, handler = logging.getLogger("blockdraft"), _Messages()
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        # SIGTERM unwinds like Ctrl-C, so that unfinished files are cleaned up.
        on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            return super().invoke(context)
        except OptionError as error:
            raise click.ClickException(worded(error.message, as_flag)) from error
        except BlockdraftError as error:
            raise click.ClickException(str(error)) from error
        except KeyboardInterrupt:
            context.exit(130)
        except BrokenPipeError:
            raise  # click then ends quietly.
        except OSError as error:
            raise click.ClickException(
                f"{error}. Check the path, its permissions and the free space."
            ) from error
        finally:
            signal.signal(signal.SIGTERM, on_terminate)
            logger.removeHandler(handler)


@click.group(cls=_Commands, commands=[command for commands in _SECTIONS.values() for command in commands])
@click.version_option(package_name="blockdraft")
def main() -> None:
    """Translate, summarise and transcribe faster, with the model's own output.

    \b
    blockdraft generate google-t5/t5-small --task translation_en_to_de "The ferry leaves at noon."
    """
