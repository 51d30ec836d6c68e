"""PyTorch modules as parts of the neutral network. Arrays share the model's memory."""

from typing import Any

from blockdraft.errors import CheckpointError
from blockdraft.export.spec import Activation, Linear, Norm, Weight

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


def array(tensor: Any) -> Weight:
    weight: Weight = tensor.detach().numpy()
    return weight


def linear(module: Any) -> Linear:
    return Linear(array(module.weight), None if module.bias is None else array(module.bias))


def layer_norm(module: Any) -> Norm:
    return Norm(array(module.weight), array(module.bias), module.eps)


def rms_norm(module: Any) -> Norm:
    return Norm(array(module.weight), None, module.variance_epsilon)


def activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise CheckpointError(
            f"The activation {name!r} is not supported. Use a checkpoint with: {', '.join(_ACTIVATIONS)}."
        )
    return _ACTIVATIONS[name]
