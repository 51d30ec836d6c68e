"""Run a drafter in PyTorch, as the graphs of `export/graphs/drafters.py` do in ONNX."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from blockdraft.export.spec import weights_of
from blockdraft.export.trained_drafter import TrainedDrafter
from blockdraft.training.layers import Layers, Tensors, mask
from blockdraft.training.products import linear
from blockdraft.training.sampled_softmax import Sample, sample_shortlist

PADDING = -1


@dataclass(frozen=True)
class EncodedSource:
    ids: Tensor  # [batch, source], padded with PADDING
    memory: Tensor  # [batch, source, width]


@dataclass(frozen=True)
class DecoderInputs:
    """Each position has an input token and a label, which is the token to predict or PADDING."""

    tokens: Tensor  # [batch, length]
    labels: Tensor
    positions: Tensor  # [batch or 1, length]
    visible: Tensor  # [batch or 1, length, length]


class Candidates(NamedTuple):
    """These match the output of a drafter's graph, except that a repeated token has probability 0."""

    ids: Tensor  # [positions, count]
    probs: Tensor


class DrafterNetwork:
    """Only the embeddings of the shortlist and the mask are trained; the rest stay the verifier's."""

    def __init__(self, drafter: TrainedDrafter, device: torch.device, dropout: float = 0.0) -> None:
        self.drafter, self.device = drafter, device
        self._tensors = tensors = Tensors(device)
        self._decoder = Layers(tensors, drafter.decoder, dropout)
        self._trained_tokens = np.append(drafter.shortlist, drafter.mask_token)
        self._rows = drafter.decoder.embedding[self._trained_tokens]
        self._slots = torch.from_numpy(drafter.slots(0)).to(device)
        bridge, decoder, encoder = drafter.bridge, drafter.decoder, drafter.encoder
        tables = [self._rows, bridge.positions, decoder.positions, decoder.relative_bias, drafter.bias]
        parts = [decoder.layers, decoder.final_norm, bridge.projection, bridge.norm, drafter.pointer]
        inner = list(
            weights_of([parts, drafter.follow_bonus, drafter.reranker if drafter.block_size > 1 else None])
        )

        def trained(part: object) -> list[Tensor]:
            return [tensors[array].requires_grad_() for array in weights_of(part)]

        self.matrices = trained([array for array in inner if array.ndim == 2])
        self.tables = trained([tables, [array for array in inner if array.ndim == 1]])
        self.encoder_weights = trained(
            encoder and [encoder.layers, encoder.embedding_norm, encoder.final_norm]
        )

    def store(self) -> TrainedDrafter:
        """Write the current weights into the description, and return it."""
        self._tensors.store()
        self.drafter.decoder.embedding[self._trained_tokens] = self._rows
        return self.drafter

    def encode(self, ids: Tensor, verifier_states: Tensor | None) -> EncodedSource:
        tensors, layers, bridge = self._tensors, self._decoder, self.drafter.bridge
        positions = torch.arange(ids.shape[1], device=self.device)[None]
        if (encoder := self.drafter.encoder) is not None:
            embedded = tensors[encoder.embedding][ids]
            states = Layers(tensors, encoder, 0.0).run(embedded, positions, (ids != PADDING)[:, None])
        else:
            assert verifier_states is not None
            states = verifier_states
        states = layers.linear((states - tensors[bridge.mean]) * tensors[bridge.scale], bridge.projection)
        return EncodedSource(
            ids, layers.norm(layers.drop(states) + layers.rows(bridge.positions, positions), bridge.norm)
        )

    def log_probs(
        self, source: EncodedSource, inputs: DecoderInputs, chosen: Tensor, sample: Sample | None = None
    ) -> Tensor:
        """Return log-probabilities at the `chosen` positions, as [chosen, listed + source].

        The listed columns are the shortlist, or its `sample` if one is given.
        """
        drafter, tensors, layers = self.drafter, self._tensors, self._decoder
        embedded, listed = self._embed(inputs.tokens), len(drafter.shortlist)
        inside = (source.ids != PADDING)[:, None]
        states = layers.run(layers.drop(embedded), inputs.positions, inputs.visible, (source.memory, inside))
        states = states * drafter.decoder.width**-0.5
        before = torch.cat([source.ids[:, :1], source.ids[:, :-1]], 1)
        bonus = (before[:, None] == inputs.tokens[..., None]) * tensors[drafter.follow_bonus]
        pointed = states @ layers.linear(source.memory, drafter.pointer).mT + bonus + mask(inside)
        rows, bias = tensors[self._rows][:listed], tensors[drafter.bias][tensors[drafter.shortlist]]
        if sample is not None:
            rows, bias = functional.embedding(sample.slots, rows), bias[sample.slots] + sample.log_weights
        return torch.cat([linear(states[chosen], rows, bias), pointed[chosen]], 1).log_softmax(1)

    def losses(self, source: EncodedSource, inputs: DecoderInputs) -> Tensor:
        """Return the cross-entropy at each position, or 0 where there is no label that can be drafted."""
        listed = len(self.drafter.shortlist)
        slots = self._slots[inputs.labels]
        copies = source.ids[:, None] == inputs.labels[..., None]
        chosen = (inputs.labels != PADDING) & ((slots < listed) | copies.any(2))
        slots, copies = slots[chosen, None], copies[chosen]
        sample = sample_shortlist(listed, slots)
        size = len(sample.slots)
        sources = torch.arange(size, size + copies.shape[1], device=self.device).expand_as(copies)
        columns = torch.cat([torch.searchsorted(sample.slots, slots), sources], 1)
        log_probs = self.log_probs(source, inputs, chosen, sample).gather(1, columns)
        losses = -(log_probs + mask(torch.cat([slots < listed, copies], 1))).logsumexp(1)
        return torch.zeros(chosen.shape, device=self.device).masked_scatter(chosen, losses)

    @torch.no_grad()
    def candidates(self, source: EncodedSource, inputs: DecoderInputs, chosen: Tensor) -> Candidates:
        """Return the likeliest tokens at the `chosen` positions."""
        shortlist = self._tensors[self.drafter.shortlist]
        copied = source.ids[chosen.nonzero()[:, 0]].clamp(0, self.drafter.mask_token - 1)
        listed, pointed = self.log_probs(source, inputs, chosen).exp().tensor_split([len(shortlist)], 1)
        slots = self._slots[copied]
        shared = listed.gather(1, slots.clamp(max=len(shortlist) - 1)) * (slots < len(shortlist))
        words = listed.topk(self.drafter.candidates)
        pointed = torch.where(pointed > 0, pointed + shared, 0)  # Padding keeps probability 0.
        probs, columns = torch.cat([words.values, pointed], 1).topk(self.drafter.candidates)
        ids = torch.cat([shortlist[words.indices], copied], 1).gather(1, columns)
        return Candidates(ids, probs.masked_fill((ids[..., None] == ids[:, None]).tril(-1).any(2), 0))

    def reranked(self, candidates: Candidates, context: Tensor) -> Tensor:
        """Return log-probabilities as `Reranker.rerank` does. The last column is for all other tokens."""
        head, layers = self.drafter.reranker, self._decoder
        assert head is not None
        priors = torch.cat([candidates.probs, 1 - candidates.probs.sum(1, keepdim=True)], 1).clamp(1e-9)
        rows = self._embed(functional.pad(candidates.ids, (0, 1), value=self.drafter.mask_token))
        inputs = torch.cat([self._embed(context).flatten(1), (priors[:, None] @ rows.detach())[:, 0]], 1)
        query = layers.linear(layers.linear(inputs, head.up).relu(), head.down)
        scores = (rows @ query[..., None])[..., 0] * query.shape[1] ** -0.5
        return torch.log_softmax(priors.log() + scores, 1)

    def _embed(self, tokens: Tensor) -> Tensor:
        drafter, slots = self.drafter, self._slots[tokens]
        # The mask's row follows those of the shortlist.
        is_trained = (slots < len(drafter.shortlist)) | (tokens == drafter.mask_token)
        trained = functional.embedding(slots, self._tensors[self._rows])
        return torch.where(is_trained[..., None], trained, self._tensors[drafter.decoder.embedding][tokens])
