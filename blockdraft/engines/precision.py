"""Which of a bundle's precisions to use."""

import logging

from blockdraft.bundle.folder import Bundle
from blockdraft.errors import OptionError

logger = logging.getLogger(__name__)


def choose_precision(bundle: Bundle, asked: str | None, *, on_gpu: bool) -> str:
    held, usual = bundle.manifest.precisions, "fp16" if on_gpu else "fp32"
    if asked is not None and asked not in held:
        raise OptionError(
            f"{bundle.folder} has no {asked} graphs. "
            f"Choose --precision from: {', '.join(held)}, or export again."
        )
    if asked is None and usual not in held:
        other = next(iter(held))
        logger.warning("Using %s, since the bundle was not exported with --precision %s.", other, usual)
        return other
    return asked or usual
