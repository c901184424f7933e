"""Stops training when the validation loss no longer falls, and keeps the weights with the lowest loss."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.settings import TrainingSettings
from mimir_dlm_plugin.training.master_weights import get_local_shard
from mimir_dlm_plugin.training.objective import Objective
from mimir_dlm_plugin.training.updates import iterate_losses
from mimir_dlm_plugin.utils.distributed import get_distributed_context

log = logging.getLogger("mimir_dlm")


class EarlyStopping:
    """Every evaluation uses the same masks, so a difference between two losses is due to the weights alone."""

    def __init__(
        self, objective: Objective, examples: Sequence[Document], recipe: TrainingSettings, round_count: int
    ) -> None:
        self._objective, self._examples, self._round_count = objective, examples, round_count
        self._recipe = replace(recipe, loss_weight="1/t")
        self._weights = [weight for weight in objective.parameters() if weight.requires_grad]
        self.state: dict[str, Any] = {"losses": {}, "best_weights": []}
        """`losses` is keyed by the number of updates. A checkpoint stores this dict."""

    @property
    def best_update(self) -> int:
        return min(self.state["losses"], key=self.state["losses"].get)

    @property
    def should_stop(self) -> bool:
        updates = list(self.state["losses"])
        return len(updates) > self._round_count and self.best_update not in updates[-self._round_count :]

    @torch.no_grad()
    def evaluate(self, update_count: int) -> None:
        context = get_distributed_context()
        step_count = math.ceil(len(self._examples) / self._recipe.batch_size / context.world_size)
        losses = iterate_losses(self._objective, self._examples, "validation", self._recipe, step_count, context)
        self.state["losses"][update_count] = float(np.mean(context.gather(sum(map(float, losses)))))
        if reshard := getattr(self._objective, "reshard", None):
            # FSDP keeps the gathered weights of the root module until a backward pass.
            reshard()
        if self.best_update == update_count:
            self.state["best_weights"] = [get_local_shard(weight).to("cpu", copy=True) for weight in self._weights]

    def restore_best_weights(self) -> dict[str, Any]:
        """Return the entry of finetune.json."""
        for weight, best_weight in zip(self._weights, self.state["best_weights"], strict=True):
            get_local_shard(weight).copy_(best_weight)
        losses, best_update = self.state["losses"], self.best_update
        log.info("Kept update %d of %d, with validation loss %.4f.", best_update, max(losses), losses[best_update])
        return {"best_update": best_update, "updates": list(losses), "losses": list(losses.values())}
