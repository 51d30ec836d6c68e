"""Training multiplies matrices in BF16 on a CPU that has instructions for it. Weights stay in FP32."""

import torch
from torch import Tensor
from torch.nn import functional

_ROWS = 64  # oneDNN compiles a kernel for each shape, so rows are padded to a multiple of this.


def product_type(device: torch.device) -> torch.dtype:
    """Return BF16 on a CPU that has it, and otherwise FP32, since emulated BF16 is slow."""
    is_native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16")
    return torch.bfloat16 if is_native else torch.float32


def linear(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    dtype = product_type(states.device)
    if dtype == torch.float32 or not torch.is_grad_enabled():
        return functional.linear(states, weight, bias)
    rows = states.flatten(0, -2).to(dtype)
    padded = functional.pad(rows, (0, 0, 0, -len(rows) % _ROWS))
    outputs = functional.linear(padded, weight.to(dtype), None if bias is None else bias.to(dtype))
    return outputs[: len(rows)].float().view(*states.shape[:-1], len(weight))
