"""Recording a graph as fused operations for the CPU engine, while its ONNX nodes are written.

Values go by their ONNX names. What the engine does on the way into or out of a product joins that product.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from blockdraft.bundle.program import Operation, Weight

_VALUES = ("input", "gate", "residual", "keys", "values")  # the arguments that name a value


@dataclass(eq=False)
class _Step:
    kind: Any
    arguments: dict[str, Any]


@dataclass
class Fusion:
    _steps: list[_Step] = field(default_factory=list)
    _makers: dict[str, _Step] = field(default_factory=dict)
    # A value that its user works out from another, given these arguments.
    _deferred: dict[str, dict[str, Any]] = field(default_factory=dict)

    def add(self, kind: str, result: str = "", **arguments: Any) -> str:
        """Record an operation that makes `result`. Arguments that are None are left out."""
        self._makers[result] = step = _Step(kind, {**arguments, **self._resolved(arguments.get("input"))})
        self._deferred.pop(result, None)
        self._steps.append(step)
        return result

    def defer(self, result: str, value: str, **arguments: Any) -> str:
        """Leave the work that makes `result` to its user. With no arguments, it is `value` reshaped."""
        if result != value:
            self._deferred[result] = {**self._resolved(value), **arguments}
        return result

    def extend(self, result: str, value: str, kind: str | None = None, **arguments: Any) -> str:
        """Let the operation that makes `value` go on to make `result`."""
        self._makers[result] = step = self._makers[self._resolved(value)["input"]]
        step.kind, step.arguments = kind or step.kind, step.arguments | arguments
        return result

    def operations(self) -> list[Operation]:
        indices = {name: self._steps.index(step) for name, step in self._makers.items()}

        def encoded(name: str, argument: Any) -> Any:
            return indices[self._resolved(argument)["input"]] if name in _VALUES else argument

        return [
            Operation(
                step.kind,
                {name: encoded(name, value) for name, value in step.arguments.items() if value is not None},
            )
            for step in self._steps
        ]

    def _resolved(self, value: str | None) -> Mapping[str, Any]:
        return self._deferred.get(value or "", {"input": value})


def stored_as(array: np.ndarray, offset: int) -> Weight:
    dtype: Any = array.dtype.name
    strides = tuple(array.itemsize * int(np.prod(array.shape[axis + 1 :])) for axis in range(array.ndim))
    return Weight(offset, dtype, array.shape, strides)
