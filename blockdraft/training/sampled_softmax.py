"""A training step scores a sample of the shortlist, since all of it would take half of the step."""

from typing import NamedTuple

import torch
from torch import Tensor

_SIZE = 2048  # A sample has this many tokens, unless the labels need more.
_COMMONEST = 768  # This many of the commonest tokens are in every sample.
_MIN_DRAWN = 256


class Sample(NamedTuple):
    slots: Tensor  # These index the shortlist, in ascending order.
    log_weights: Tensor  # Each slot stands for this many tokens, so the softmax's sum is unbiased.


def sample_shortlist(listed: int, labels: Tensor) -> Sample:
    """Sample a shortlist of `listed` tokens, which is sorted by frequency, keeping every label.

    A label is a slot, or `listed` for a token that is not in the shortlist.
    """
    is_needed = torch.arange(listed + 1, device=labels.device) < _COMMONEST
    is_needed[labels] = True
    is_needed = is_needed[:listed]
    needed = int(is_needed.sum())
    size = min(max(_SIZE, needed + _MIN_DRAWN), listed)
    slots = (is_needed + torch.rand(listed, device=labels.device)).topk(size).indices.sort().values
    weight = (listed - needed) / max(size - needed, 1)
    return Sample(slots, torch.where(is_needed[slots], 1.0, weight).log())
