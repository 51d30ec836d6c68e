"""What the runtime needs from a backend."""

from collections.abc import Mapping
from typing import Any, Protocol

from numpy.typing import NDArray

Buffers = Mapping[str, NDArray[Any]]
Shapes = Mapping[str, tuple[int, ...]]  # -1 for a dynamic axis


class Engine(Protocol):
    """One graph. The caller owns every buffer, and an output may share its buffer with an input."""

    inputs: Shapes
    outputs: Shapes

    def bind(self, inputs: Buffers, outputs: Buffers) -> None:
        """Point tensors at contiguous buffers. A tensor stays bound until it is bound again."""

    def run(self) -> None:
        """Compute the bound outputs in place."""

    def unbind(self) -> None:
        """Let go of every buffer."""
