"""Every drafter learns next tokens. A block drafter also learns masked blocks, with glancing."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from blockdraft.bundle.contract import RERANKER_CONTEXT
from blockdraft.training.corpus import Example
from blockdraft.training.network import PADDING, DecoderInputs, DrafterNetwork, EncodedSource
from blockdraft.training.recipe import Recipe


def loss(network: DrafterNetwork, batch: list[Example], recipe: Recipe, progress: float) -> Tensor:
    """Return the mean loss of a batch. `progress` goes from 0 to 1 over the run."""
    source, targets = _encode(network, batch)
    if network.drafter.kind == "step" or network.drafter.block_size == 1:
        inputs = _with_blocks(network, targets, targets[:, :0])
        return network.losses(source, inputs).sum() / (inputs.labels != PADDING).sum()
    # Several random cuts share one pass over the prefix, which is causal and never sees a mask.
    odds = pad(targets[:, 2:] != PADDING, (0, 1)) + 1e-9  # A later cut leaves no mask with a label.
    cuts = odds.multinomial(min(recipe.blocks_per_example, odds.shape[1]))
    first, last = recipe.glancing
    ratio = first + (last - first) * progress
    masked = _with_blocks(network, targets, cuts)
    labelled = (masked.labels != PADDING) & (masked.tokens == network.drafter.mask_token)
    candidates, labels = network.candidates(source, masked, labelled), masked.labels[labelled]
    wrong = labelled.masked_scatter(labelled, candidates.ids[:, 0] != labels)
    inputs = _glance(network, masked, wrong, cuts, ratio)
    decay = recipe.position_decay ** torch.arange(1, network.drafter.block_size, device=network.device)
    weights = torch.cat([decay.new_ones(targets.shape[1] - 1), decay.repeat(cuts.shape[1])])
    total = (network.losses(source, inputs) * weights).sum()
    if network.drafter.reranker:  # It learns from blocks in which nothing is revealed, as in decoding.
        log_probs = network.reranked(candidates, _context(targets, masked, labelled))
        columns = pad(candidates.ids == labels[:, None], (0, 1), value=True).int().argmax(1, keepdim=True)
        total = total - log_probs.gather(1, columns)[:, 0] @ weights.expand_as(labelled)[labelled]
    return total / ((inputs.labels != PADDING) * weights).sum()


@torch.no_grad()
def tokens_per_pass(network: DrafterNetwork, batches: list[list[Example]]) -> float:
    """Return the tokens a pass, counting EOS, that exact verification of drafted chains would give."""
    size, tokens, passes = network.drafter.block_size, 0, 0
    for batch in batches:
        source, targets = _encode(network, batch)
        length = targets.shape[1] - 1
        if network.drafter.kind == "step":
            inputs = _with_blocks(network, targets, targets[:, :0])
            hits = pad(_hits(network, source, targets, inputs), (0, size))
            drafts = hits.unfold(1, size, 1)
        else:
            every = torch.arange(length, device=network.device).expand(len(batch), -1)
            drafts = torch.cat(
                [_block_hits(network, source, targets, cuts) for cuts in every.split(16, 1)], 1
            )
        for example, accepted in zip(batch, drafts.int().cumprod(2).sum(2).tolist(), strict=True):
            done = example.forced
            while done < len(example.target) - 1:
                done, passes = done + accepted[done] + 1, passes + 1
            tokens += len(example.target) - 1 - example.forced
    return tokens / passes


def _block_hits(network: DrafterNetwork, source: EncodedSource, targets: Tensor, cuts: Tensor) -> Tensor:
    """Return which tokens are right in the block after each cut, as [batch, cuts, block]."""
    inputs, length = _with_blocks(network, targets, cuts), targets.shape[1] - 1
    hits = _hits(network, source, targets, inputs)
    masks = hits[:, length:].reshape(*cuts.shape, network.drafter.block_size - 1)
    return torch.cat([hits.gather(1, cuts)[..., None], masks], 2)


def _hits(network: DrafterNetwork, source: EncodedSource, targets: Tensor, inputs: DecoderInputs) -> Tensor:
    """Return where the drafted token is the label, given that the tokens before it are right."""
    labelled = inputs.labels != PADDING
    candidates = network.candidates(source, inputs, labelled)
    best = candidates.ids[:, 0]
    if network.drafter.reranker:
        columns = network.reranked(candidates, _context(targets, inputs, labelled))[:, :-1].argmax(1, True)
        is_mask = inputs.tokens[labelled] == network.drafter.mask_token
        best = torch.where(is_mask, candidates.ids.gather(1, columns)[:, 0], best)
    return labelled.masked_scatter(labelled, best == inputs.labels[labelled])


def _context(targets: Tensor, inputs: DecoderInputs, chosen: Tensor) -> Tensor:
    """Return the last tokens before the label of each chosen position, as [chosen, context]."""
    offsets = torch.arange(1 - RERANKER_CONTEXT, 1, device=targets.device)
    positions = inputs.positions.expand_as(chosen)[chosen][:, None] + offsets
    return targets[chosen.nonzero()[:, :1], positions.clamp(min=0)]


def _encode(network: DrafterNetwork, batch: list[Example]) -> tuple[EncodedSource, Tensor]:
    def stacked(name: str, padding: int) -> Tensor:
        rows = [torch.from_numpy(getattr(example, name)) for example in batch]
        return pad_sequence(rows, batch_first=True, padding_value=padding).to(network.device)

    states = stacked("states", 0).float() if network.drafter.encoder is None else None
    return network.encode(stacked("source", PADDING).long(), states), stacked("target", PADDING).long()


def _with_blocks(network: DrafterNetwork, targets: Tensor, cuts: Tensor) -> DecoderInputs:
    """Lay out the targets, and then a block of masks for each of `cuts`, which is [batch, blocks]."""
    masks, length = network.drafter.block_size - 1, targets.shape[1] - 1
    prefix = torch.arange(length, device=network.device)[None]
    if not cuts.shape[1] or not masks:
        return DecoderInputs(
            targets[:, :-1].clamp(min=0), targets[:, 1:], prefix, prefix[:, None] <= prefix[..., None]
        )
    prefix = prefix.expand(len(targets), -1)
    offsets = torch.arange(1, masks + 1, device=network.device)
    positions = torch.cat([prefix, (cuts[..., None] + offsets).flatten(1)], 1)
    horizons = torch.cat([prefix, cuts.repeat_interleave(masks, 1)], 1)
    # Each position gets the number of its block. Those of the prefix get negative numbers.
    blocks = (torch.arange(positions.shape[1], device=network.device) - length) // masks
    visible = torch.where(blocks < 0, positions[:, None] <= horizons[..., None], blocks == blocks[:, None])
    tokens = pad(targets[:, :-1].clamp(min=0), (0, cuts.shape[1] * masks), value=network.drafter.mask_token)
    labels = pad(targets, (0, masks + 1), value=PADDING).gather(1, positions + 1)
    return DecoderInputs(tokens, labels, positions, visible)


def _glance(
    network: DrafterNetwork, inputs: DecoderInputs, wrong: Tensor, cuts: Tensor, ratio: float
) -> DecoderInputs:
    """Reveal some of each block, more where the drafter is more wrong, and leave that out of the loss."""
    shape = (*cuts.shape, network.drafter.block_size - 1)
    labelled = (inputs.labels != PADDING) & (inputs.tokens == network.drafter.mask_token)

    def blocks(values: Tensor) -> Tensor:
        return values[:, -shape[1] * shape[2] :].view(shape)

    eligible = blocks(labelled).clone()
    eligible[..., -1] = False  # A label is revealed as the next input, and the last has no next input.
    ranks = torch.rand(shape, device=network.device).masked_fill(~eligible, 2).argsort().argsort()
    revealed = torch.zeros_like(labelled)
    blocks(revealed).copy_(eligible & (ranks < (blocks(wrong).sum(2, keepdim=True) * ratio).floor()))
    tokens = torch.where(revealed.roll(1, 1), inputs.labels.roll(1, 1), inputs.tokens)
    return replace(inputs, tokens=tokens, labels=inputs.labels.masked_fill(revealed, PADDING))
