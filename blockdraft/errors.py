"""Errors whose message is meant for the user: each names a cause and a remedy."""


class BlockdraftError(Exception):
    """The base of every error that Blockdraft raises on purpose."""


class BundleError(BlockdraftError):
    """A bundle is missing, damaged or cannot be written."""


class CheckpointError(BlockdraftError):
    """A checkpoint cannot be found, read or exported faithfully."""


class OptionError(BlockdraftError, ValueError):
    """An option is invalid, or does not apply to this model."""


class InputError(BlockdraftError, ValueError):
    """One input cannot be decoded. Other inputs are unaffected."""


class EngineError(BlockdraftError):
    """A backend is unavailable, or failed to load or run a graph."""


class TrainingError(BlockdraftError):
    """A drafter cannot be trained from this text, or in this time."""


class CalibrationError(BlockdraftError):
    """A bundle cannot be calibrated on these samples."""


class FileError(BlockdraftError):
    """An input file cannot be read, or an output file cannot be written or resumed."""


def summarise(error: BaseException) -> str:
    """The first line of a library's message, fit for quoting inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__
