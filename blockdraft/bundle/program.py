"""A graph as the fused CPU engine runs it: a list of operations on the weight file that the ONNX graph uses.

`engines/native/kernels/module.cpp` names each kind of operation and its arguments, and checks them.
"""

from typing import Literal

from msgspec import Struct

from blockdraft.bundle.contract import Tensor


class Weight(Struct, frozen=True):
    """An array in the weight file. The offset and the strides are in bytes."""

    offset: int
    dtype: Literal["float32", "float16", "int8", "int64"]
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Operation(Struct, frozen=True):
    kind: Literal[
        "lookup",
        "unfold",
        "norm",
        "linear",
        "attention",
        "store",
        "input",
        "output",
        "head",
        "timestamps",
        "pointer",
        "masks",
    ]
    # An argument that names a value holds the index of the operation that makes it.
    arguments: dict[str, Weight | bool | int | float | str]


class Program(Struct, frozen=True):
    inputs: dict[str, Tensor]  # as the ONNX graph declares them
    outputs: dict[str, Tensor]
    operations: list[Operation]


class Programs(Struct, frozen=True):
    encoder: Program
    decoder: Program
