"""Train the drafter's matrices with Muon and the rest with Adam. Their state is saved as plain tensors."""

from collections import defaultdict
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from blockdraft.training.network import DrafterNetwork
from blockdraft.training.products import product_type
from blockdraft.training.recipe import Recipe

_MOMENTUM = 0.9
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Jordan et al. (2024)
_ITERATIONS = 4


class Optimiser:
    """`torch.optim.Muon` always computes in BF16, which most CPUs emulate slowly, so it is not used."""

    def __init__(self, network: DrafterNetwork, recipe: Recipe) -> None:
        self._recipe = recipe
        self._weights = [*network.matrices, *network.tables, *network.encoder_weights]
        self._rates = (recipe.table_rate, recipe.encoder_rate)
        groups = [{"params": network.tables}, {"params": network.encoder_weights}]
        self._adam = torch.optim.Adam(groups, betas=(0.9, 0.98), fused=True)
        alike: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for matrix in network.matrices:
            alike[matrix.shape].append(matrix)
        self._groups = [(group, group[0].new_zeros(len(group), *shape)) for shape, group in alike.items()]

    @torch.no_grad()
    def step(self, rate_factor: float) -> None:
        torch.nn.utils.clip_grad_norm_(self._weights, 1.0)
        for group, rate in zip(self._adam.param_groups, self._rates, strict=True):
            group["lr"] = rate * rate_factor
        self._adam.step()
        rate = self._recipe.matrix_rate * rate_factor
        for matrices, momentum in self._groups:
            gradients = torch.stack([matrix.grad for matrix in matrices if matrix.grad is not None])
            momentum.lerp_(gradients, 1 - _MOMENTUM)
            updates = _orthogonalised(gradients.lerp(momentum, _MOMENTUM))
            gain = max(1, updates.shape[1] / updates.shape[2]) ** 0.5
            for matrix, update in zip(matrices, updates, strict=True):
                matrix.mul_(1 - rate * self._recipe.weight_decay).sub_(update, alpha=rate * gain)
        for weight in self._weights:
            weight.grad = None

    def state(self) -> dict[str, NDArray[Any]]:
        tensors = {f"muon.{index}.momentum": momentum for index, (_, momentum) in enumerate(self._groups)}
        for index, values in self._adam.state_dict()["state"].items():
            tensors |= {f"adam.{index}.{name}": tensor for name, tensor in values.items()}
        return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}

    def restore(self, state: dict[str, NDArray[Any]]) -> None:
        adam: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, array in state.items():
            owner, index, name = key.split(".")
            if owner == "muon":
                self._groups[int(index)][1].copy_(torch.from_numpy(array))
            else:
                adam[int(index)][name] = torch.from_numpy(array)
        self._adam.load_state_dict(self._adam.state_dict() | {"state": adam})


def _orthogonalised(matrices: Tensor) -> Tensor:
    """Push every singular value towards 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalised(matrices.mT).mT
    first, third, fifth = _NEWTON_SCHULZ
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    matrices = matrices.to(product_type(matrices.device))
    for _ in range(_ITERATIONS):
        gram = matrices @ matrices.mT
        matrices = torch.baddbmm(
            matrices, torch.baddbmm(gram, gram, gram, beta=third, alpha=fifth), matrices, beta=first
        )
    return matrices.float()
