"""What differs between the bundle formats that have been released. No other module knows their versions."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockdraft.bundle import contract
from blockdraft.bundle.manifest import Manifest

_INPUTS_SINCE_2 = {contract.POSITION_IDS, contract.ATTENTION_MASK, contract.TOP_K, contract.NAMED_IDS}
_OUTPUTS_SINCE_2 = {contract.LOG_SUM_EXP, contract.NAMED_LOGITS, contract.HIDDEN_STATES}


def verifier_signatures(manifest: Manifest, precision: str) -> tuple[contract.Signature, contract.Signature]:
    """Return the tensors that the encoder and the decoder have in this bundle's format."""
    encoder, decoder = contract.verifier_signatures(manifest, precision)
    if manifest.format_version == 1:
        decoder = contract.Signature(decoder.inputs - _INPUTS_SINCE_2, decoder.outputs - _OUTPUTS_SINCE_2)
    return encoder, decoder


def has_full_verifier(manifest: Manifest) -> bool:
    """Return whether the verifier scores trees, and can give more than its default candidates."""
    return manifest.format_version > 1


def retired_inputs(names: Collection[str], rows: int, width: int) -> dict[str, NDArray[Any]]:
    """Return neutral values for those of a decoder's inputs that the current format does not have."""
    if contract.PACKED not in names:
        return {}
    indices = np.arange(rows * width)
    return {contract.PACKED: indices, contract.UNPACKED: indices.reshape(rows, width)}
