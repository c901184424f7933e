"""Ordinary training updates: shuffled batches, divided among accumulation steps and processes."""

import math
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.engine.windowing import build_windows
from mimir_dlm_plugin.settings import TrainingSettings
from mimir_dlm_plugin.training.goldfish import select_trained_tokens
from mimir_dlm_plugin.training.objective import Objective, sample_masked_example
from mimir_dlm_plugin.utils.distributed import DistributedContext, get_distributed_context


class Updates(Protocol):
    count_per_epoch: int

    def apply(self, update_index: int) -> float:
        """Step the optimizer once. The mean of the processes' return values is the loss."""


class ShuffledUpdates:
    """Orders and masks depend only on `seed` and the epoch, so a resumed run repeats them."""

    def __init__(
        self,
        objective: Objective,
        optimizer: torch.optim.Optimizer,
        examples: Sequence[Document],
        recipe: TrainingSettings,
        seed: int,
        goldfish: int | None,
    ) -> None:
        self._objective, self._optimizer, self._examples, self._recipe = objective, optimizer, examples, recipe
        self._seed, self._goldfish, self._batch_size = seed, goldfish, get_global_batch_size(recipe)
        self._order = np.empty(0, int)
        self.count_per_epoch = math.ceil(len(examples) / self._batch_size)

    def apply(self, update_index: int) -> float:
        epoch, batch_index = divmod(update_index, self.count_per_epoch)
        if batch_index == 0 or not len(self._order):
            self._order = np.random.default_rng([self._seed, epoch]).permutation(len(self._examples))
        batch = [self._examples[index] for index in self._order[batch_index * self._batch_size :][: self._batch_size]]
        recipe, context = self._recipe, get_distributed_context()
        losses = iterate_losses(self._objective, batch, str(epoch), recipe, recipe.accumulate, context, self._goldfish)
        loss = sum(map(backpropagate_loss, losses))
        torch.nn.utils.clip_grad_norm_(self._objective.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss


def get_global_batch_size(recipe: TrainingSettings) -> int:
    return recipe.batch_size * recipe.accumulate * get_distributed_context().world_size


def iterate_losses(
    objective: Objective,
    batch: Sequence[Document],
    mask_stream: str,
    recipe: TrainingSettings,
    step_count: int,
    context: DistributedContext,
    goldfish: int | None = None,
) -> Iterator[Tensor]:
    """Run this process's part of `batch` in `step_count` passes. The mean of the processes' sums is the token loss."""
    examples = [sample_masked_example(document, recipe, mask_stream) for document in batch]
    masked_count = sum(len(query.read) for query, _ in examples)
    token_count = sum(len(document.positions) for document in batch) if recipe.loss_weight == "1/t" else masked_count
    for step in range(step_count):
        # Every process must join each pass, so one with no example uses weight 0.
        local_examples = examples[context.rank + step * context.world_size :: context.world_size * step_count] or [
            (examples[0][0], 0.0)
        ]
        windows = [build_windows(query, objective.model.traits)[0] for query, _ in local_examples]
        weights = [
            weight * select_trained_tokens(query.tokens, query.read, goldfish) for query, weight in local_examples
        ]
        yield objective(windows, weights) * context.world_size / token_count


def backpropagate_loss(loss: Tensor) -> float:
    loss.backward()
    if not math.isfinite(value := loss.item()):
        raise AuditError("The training loss is not finite. Lower --learning_rate, or use --dtype float32.")
    return value
