"""What one input asks of a model."""

import re

from blockdraft.bundle.manifest import OTHER, Manifest, Purpose
from blockdraft.bundle.purposes import asked_by

_INSTRUCTION = re.compile(
    r"\W{0,16}(?:translate\b|summari[sz]e\b|(?:translat|summar)\w{1,8}(?= ?:))[^:\n]{0,100}", re.IGNORECASE
)


def purpose_of(manifest: Manifest, text: str) -> Purpose:
    """Return the purpose for one input to the task in view. Only the start of `text` is read.

    An instruction such as "translate English to German:" counts only if it adds to what the bundle says.
    So a translator of known languages takes "Summarize the report." as a sentence to translate.
    """
    stored = manifest.purpose
    if manifest.text.prefix.strip() or manifest.text.languages or not (found := _INSTRUCTION.match(text)):
        return stored
    asked = asked_by(found[0])
    return asked if asked and stored in (OTHER, Purpose(asked.kind)) else stored
