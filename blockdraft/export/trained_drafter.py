"""A drafter that Blockdraft trains: its description, and the safetensors file that holds it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from blockdraft.bundle.manifest import Manifest
from blockdraft.errors import CheckpointError, summarise
from blockdraft.export.spec import Linear, Norm, Stack, Weight
from blockdraft.export.tensor_files import write_tensors

Kind = Literal["step", "block"]

CANDIDATES = 4  # A drafter's other choices make branches, and stand in when the rules ban its best.
RERANKED_CANDIDATES = 16

_FORMAT_KEY = "blockdraft_drafter_1"  # A change of format takes a new key in the metadata.


@dataclass(frozen=True)
class VerifierIdentity:
    name: str
    fingerprint: str
    prefix: str

    @classmethod
    def of(cls, manifest: Manifest) -> "VerifierIdentity":
        return cls(manifest.origin.name, manifest.model.fingerprint, manifest.text.prefix)

    def matches(self, other: "VerifierIdentity") -> bool:
        return (self.fingerprint, self.prefix) == (other.fingerprint, other.prefix)

    def __str__(self) -> str:
        return f"{self.name} (weights {self.fingerprint[:8]}, prefix {self.prefix!r})"


@dataclass(frozen=True)
class Bridge:
    """The layers that turn an encoder's states into what the drafter attends to."""

    mean: Weight  # these two standardise each feature, and are not trained
    scale: Weight
    projection: Linear
    positions: Weight  # added, since relative positions leave none in the states
    norm: Norm


@dataclass(frozen=True)
class RerankerWeights:
    """The weights of a block drafter's sequential head, which `runtime/drafting/reranker.py` runs."""

    up: Linear
    down: Linear


@dataclass(frozen=True, kw_only=True)
class TrainedDrafter:
    """One softmax covers a shortlist of tokens and the source positions, which stand for their tokens."""

    kind: Kind
    verifier: VerifierIdentity
    block_size: int
    encoder: Stack | None  # None to read the verifier's
    bridge: Bridge
    decoder: Stack  # its embedding is also the output projection, and its last row is the mask
    shortlist: NDArray[np.int64]
    bias: Weight  # [vocabulary + 1]
    pointer: Linear  # a key for each source position
    follow_bonus: Weight  # [1], for a source position that comes just after the current token
    reranker: RerankerWeights | None = None

    @property
    def candidates(self) -> int:
        """Return how many candidates a run gives for each position."""
        return RERANKED_CANDIDATES if self.reranker else CANDIDATES

    @property
    def mask_token(self) -> int:
        return len(self.decoder.embedding) - 1

    def slots(self, vocabulary: int) -> NDArray[np.int64]:
        """Return each token's index in the shortlist, or the shortlist's length if it is not listed."""
        slots = np.full(max(vocabulary, len(self.bias)), len(self.shortlist), np.int64)
        slots[self.shortlist] = np.arange(len(self.shortlist))
        return slots

    def save(self, path: Path) -> None:
        arrays: dict[str, NDArray[Any]] = {}

        def name(array: NDArray[Any]) -> str:
            arrays[key := str(len(arrays))] = array
            return key

        write_tensors(path, arrays, {_FORMAT_KEY: msgspec.json.encode(self, enc_hook=name).decode()})

    @classmethod
    def load(cls, path: Path) -> "TrainedDrafter":
        try:
            with safe_open(path, "numpy") as file:
                if (description := (file.metadata() or {}).get(_FORMAT_KEY)) is None:
                    raise ValueError("this release of `blockdraft train` did not write it")
                return msgspec.json.decode(
                    description, type=cls, dec_hook=lambda _, key: file.get_tensor(key)
                )
        except (OSError, ValueError, SafetensorError, msgspec.DecodeError) as error:
            raise CheckpointError(
                f"Cannot read the drafter {path}: {summarise(error)}. Copy it again, or train a new one."
            ) from error
