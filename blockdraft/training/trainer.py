"""The training loop's schedule follows the clock, and a killed run resumes from its snapshots."""

import logging
import math
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file

from blockdraft.errors import TrainingError
from blockdraft.export.tensor_files import write_tensors
from blockdraft.export.trained_drafter import TrainedDrafter
from blockdraft.training import objective
from blockdraft.training.corpus import Corpus, by_length
from blockdraft.training.network import DrafterNetwork
from blockdraft.training.optimiser import Optimiser
from blockdraft.training.progress import Ticker
from blockdraft.training.recipe import Recipe

logger = logging.getLogger(__name__)

SNAPSHOT_SECONDS = 60.0
_VALIDATION_EXAMPLES = 100  # The progress lines measure this many held-out examples.


@dataclass(frozen=True)
class Snapshot:
    """One file holds the weights and another the rest of the state, which a finished run deletes."""

    weights: Path

    @property
    def state(self) -> Path:
        return self.weights.with_suffix(".state")

    def seconds_spent(self) -> float:
        return float(load_file(self.state)["clock"][0]) if self.state.exists() else 0.0


@dataclass(frozen=True)
class Budget:
    started: float  # This is on the monotonic clock, as if the run had never been interrupted.
    deadline: float
    epochs: float


class Trainer:
    def __init__(self, drafter: TrainedDrafter, corpus: Corpus, recipe: Recipe, device: torch.device) -> None:
        self._corpus, self._recipe = corpus, recipe
        self._network = DrafterNetwork(drafter, device, recipe.dropout)
        self._optimiser = Optimiser(self._network, recipe)
        self._tokens_per_epoch = int(corpus.token_counts(drafter.mask_token).sum())
        self._validation = by_length(corpus.held_out[:_VALIDATION_EXAMPLES], recipe.batch_tokens // 4)
        self._progress = self._epochs = 0.0

    def run(self, budget: Budget, snapshot: Snapshot) -> TrainedDrafter:
        """Train until the deadline or the last epoch. The learning rate reaches 0 at the earlier one."""
        if snapshot.state.exists():
            state = load_file(snapshot.state)
            _, self._progress, self._epochs = state.pop("clock").tolist()
            self._optimiser.restore(state)
        recipe, ticker = self._recipe, Ticker(SNAPSHOT_SECONDS)
        self._report()
        began, resumed_at = time.monotonic(), self._progress
        # A small corpus gets small batches, or it would give too few updates.
        size = min(recipe.batch_tokens, self._tokens_per_epoch // 16 + 1)
        batches = self._corpus.batches(size, seed=int(1000 * self._epochs))
        while self._progress < 1:
            batch = next(batches)
            loss = objective.loss(self._network, batch, recipe, self._progress)
            if not math.isfinite(loss.item()):
                raise TrainingError(
                    "The loss is not finite. Run `blockdraft check`, then train with --fresh."
                )
            loss.backward()
            self._optimiser.step(min(self._progress / recipe.warm_up, 1 - self._progress))
            self._epochs += sum(len(example.target) - 1 for example in batch) / self._tokens_per_epoch
            elapsed = (time.monotonic() - began) / max(budget.deadline - began, 1e-9)
            self._progress = max(resumed_at + (1 - resumed_at) * elapsed, self._epochs / budget.epochs)
            if ticker.due() and self._progress < 1:
                self._network.store().save(snapshot.weights)
                clock = np.array([time.monotonic() - budget.started, self._progress, self._epochs])
                write_tensors(snapshot.state, self._optimiser.state() | {"clock": clock})
                self._report()
        self._report()
        return self._network.store()

    def _report(self) -> None:
        logger.info(
            "%3.0f%%, epoch %.1f: %.2f tokens a pass on %d held-out inputs, drafting chains",
            100 * min(self._progress, 1),
            self._epochs,
            objective.tokens_per_pass(self._network, self._validation),
            sum(map(len, self._validation)),
        )
