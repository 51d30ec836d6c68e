"""What differs between the bundle formats that have been released. No other module knows their versions.

- Format 2 (release `554a935`) stores no purposes. It has a second encoder and a packed INT8 decoder, both
  tuned for ONNX Runtime, and its calibration calls that backend `cpu`.
- Format 1 (release `db0732e`) also has one task, no probes and no programs for the fused engine. Its verifier
  scores only chains.

A bundle's version is that of its verifier's graphs, so it rises only when they are all written again. Other
changes store the current schema under the old version, and its purposes show that it has been migrated.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from blockdraft.bundle import contract
from blockdraft.bundle.manifest import ONNX_RUNTIME, OTHER, Manifest, Setup
from blockdraft.bundle.purposes import with_purposes
from blockdraft.errors import BundleError

RETIRED_FILE = "cpu-encoder"  # It is never read, and the next change to the bundle deletes it.

_PACKED, _UNPACKED = "packed", "unpacked"  # They index the real tokens of the padded blocks, and the reverse.
_INPUTS_SINCE_2 = {
    contract.POSITION_IDS,
    contract.ATTENTION_MASK,
    contract.TOP_K,
    contract.NAMED_IDS,
    contract.ALL_LOGITS,
}
_OUTPUTS_SINCE_2 = {contract.LOG_SUM_EXP, contract.NAMED_LOGITS, contract.HIDDEN_STATES, contract.LOGITS}


class _Outline(msgspec.Struct):
    """The fields that must be sound before a manifest can be migrated."""

    rules: dict[str, Any]
    text: dict[str, Any]
    tasks: dict[str, dict[str, Any]] = {}
    base_task: dict[str, Any] | None = None


class _Version(msgspec.Struct):
    format_version: int


def decode_manifest(content: bytes, folder: Path) -> Manifest:
    """Decode the manifest of a bundle of any released format, and return it in the current schema."""
    version = msgspec.json.decode(content, type=_Version).format_version
    if version > contract.FORMAT_VERSION:
        raise BundleError(
            f"{folder} has bundle format {version}, and this Blockdraft reads up to "
            f"{contract.FORMAT_VERSION}. Upgrade Blockdraft, or export the checkpoint again."
        )
    stored = msgspec.json.decode(content)
    if version == contract.FORMAT_VERSION or "purpose" in stored:
        return msgspec.convert(stored, Manifest)
    old, undecided = msgspec.convert(stored, _Outline), {"purpose": msgspec.to_builtins(OTHER)}
    # Format 1 does not record the rules outside its one task, so that task stands in for the base task.
    only_task = {"prefix": old.text.get("prefix", ""), "rules": old.rules, "search": {}}
    added = {
        "search": stored.get("search") or {},
        "tasks": {name: task | undecided for name, task in old.tasks.items()},
        "base_task": (old.base_task or only_task) | undecided,
    }
    return _with_backend_renamed(with_purposes(msgspec.convert(stored | added | undecided, Manifest), folder))


def _with_backend_renamed(manifest: Manifest) -> Manifest:
    def renamed(setup: Setup) -> Setup:
        return replace(setup, backend=ONNX_RUNTIME) if setup.backend == "cpu" else setup

    return replace(manifest, calibration=manifest.calibration.with_setups(renamed))


def is_current(manifest: Manifest) -> bool:
    """Return whether the bundle has every feature. If it does not, `upgrade` adds the rest."""
    return manifest.format_version > 1


def has_full_verifier(manifest: Manifest) -> bool:
    """Return whether the verifier scores trees, and can give more than its default candidates."""
    return manifest.format_version > 1


def verifier_signatures(manifest: Manifest, precision: str) -> tuple[contract.Signature, contract.Signature]:
    """Return the tensors that the encoder and the decoder have in this bundle's format."""
    encoder, decoder = contract.verifier_signatures(manifest)
    if manifest.format_version == 1:
        decoder = contract.Signature(decoder.inputs - _INPUTS_SINCE_2, decoder.outputs - _OUTPUTS_SINCE_2)
    if manifest.format_version <= 2 and precision == "int8":
        # These are optional because `calibrate` may have written the graph again without them.
        decoder = decoder._replace(optional=(_PACKED, _UNPACKED))
    return encoder, decoder


def retired_inputs(names: Collection[str], rows: int, width: int) -> dict[str, NDArray[Any]]:
    """Return neutral values for those of a decoder's inputs that the current format does not have."""
    if _PACKED not in names:
        return {}
    indices = np.arange(rows * width)
    return {_PACKED: indices, _UNPACKED: indices.reshape(rows, width)}
