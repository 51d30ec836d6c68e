"""Errors whose message is meant for the user: each names a cause and a remedy."""

from collections.abc import Callable, Iterable
from string import Formatter

Spelling = Callable[[str], str]  # This turns an option's name in Python into its name in an interface.


def as_flag(field: str) -> str:
    return f"--{field.replace('_', '-')}"


class Message:
    """Text that names options. A `{name}` in the template is one of `values`, or else an option."""

    def __init__(self, template: str, /, **values: object) -> None:
        self._template, self._values = template, values
        self.options = [name for _, name, _, _ in Formatter().parse(template) if name and name not in values]

    def worded(self, spell: Spelling) -> str:
        return self._template.format(**{name: spell(name) for name in self.options}, **self._values)

    def __str__(self) -> str:
        return self.worded(as_flag)


def worded(message: str | Message, spell: Spelling) -> str:
    return message if isinstance(message, str) else message.worded(spell)


class BlockdraftError(Exception):
    """The base of every error that Blockdraft raises on purpose."""


class BundleError(BlockdraftError):
    """A bundle is missing, damaged or cannot be written."""


class CheckpointError(BlockdraftError):
    """A checkpoint cannot be found, read or exported faithfully."""


class OptionError(BlockdraftError, ValueError):
    """The option `field` is invalid, or does not apply to this model. Each interface words the message."""

    def __init__(self, message: str | Message, field: str | None = None) -> None:
        """By default, the field is the first option that the message names."""
        super().__init__(message, field)
        self.message, self.reason = message, worded(message, str)  # `reason` uses Python's names.
        self.field = field or (None if isinstance(message, str) else message.options[0])

    def __str__(self) -> str:
        return self.reason

    @classmethod
    def invalid(cls, field: str, value: object, remedy: str) -> "OptionError":
        return cls(Message(f"{{{field}}} is {{shown!r}}. {{remedy}}.", shown=value, remedy=remedy))

    @classmethod
    def unknown(cls, field: str, value: object, choices: Iterable[str]) -> "OptionError":
        template = f"There is no {{{field}}} {{shown!r}}. Choose from: {{choices}}."
        return cls(Message(template, shown=value, choices=", ".join(choices)))


class InputError(BlockdraftError, ValueError):
    """One input cannot be decoded. Other inputs are unaffected."""


class SourceTooLongError(InputError):
    """A source has more tokens than the model can read."""


class EngineError(BlockdraftError):
    """A backend is unavailable, or failed to load or run a graph."""


class ClosedError(BlockdraftError):
    """A `Generator` was used after it was closed."""


class TrainingError(BlockdraftError):
    """A drafter cannot be trained from this text, or in this time."""


class CalibrationError(BlockdraftError):
    """A bundle cannot be calibrated on these samples."""


class FileError(BlockdraftError):
    """An input file cannot be read, or an output file cannot be written or resumed."""


def summarise(error: BaseException) -> str:
    """Return the first line of a library's message, for quoting inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__
