"""DP-SGD (Abadi et al., 2016) with one record as the unit. Opacus does the accounting, the clipping and the noise."""

import logging
import math
import secrets
import warnings
from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np
import torch

from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.metrics.epsilon import DELTA
from mimir_dlm_plugin.settings import TrainingSettings
from mimir_dlm_plugin.settings.defences import DefenceSettings
from mimir_dlm_plugin.training.objective import Objective
from mimir_dlm_plugin.training.updates import backpropagate_loss, get_global_batch_size, iterate_losses
from mimir_dlm_plugin.utils.distributed import DistributedContext, get_distributed_context


class PrivacyPlan(TypedDict):
    """Stored as `privacy` in finetune.json."""

    epsilon: float
    delta: float
    noise_multiplier: float
    max_grad_norm: float
    sampling_rate: float
    updates: int


def _import_opacus() -> Any:
    """The import calls `logging.basicConfig`, which does nothing while the root logger has a handler."""
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        import opacus.accountants.utils  # noqa: PLC0415
    finally:
        logging.root.removeHandler(handler)
    return opacus


def plan_privacy(record_count: int, recipe: TrainingSettings, defences: DefenceSettings) -> PrivacyPlan | None:
    """Return the least noise that meets --dp_epsilon, according to the PRV accountant."""
    if defences.dp_epsilon is None:
        return None
    delta = defences.dp_delta or min(DELTA, 0.1 / record_count)
    if delta * record_count >= 1:
        raise AuditError(
            f"--dp_delta {delta:g} would allow the release of a whole record. It must be below 1 / {record_count}."
        )
    sampling_rate = min(1.0, get_global_batch_size(recipe) / record_count)
    update_count = recipe.epochs * math.ceil(record_count / get_global_batch_size(recipe))
    # The accountant warns about the loose Renyi bound that only sizes its grid.
    with warnings.catch_warnings(action="ignore"):
        noise_multiplier = _import_opacus().accountants.utils.get_noise_multiplier(
            target_epsilon=defences.dp_epsilon,
            target_delta=delta,
            sample_rate=sampling_rate,
            steps=update_count,
            accountant="prv",
            epsilon_tolerance=defences.dp_epsilon / 100,
            eps_error=defences.dp_epsilon / 100,
        )
    return PrivacyPlan(
        epsilon=defences.dp_epsilon,
        delta=delta,
        noise_multiplier=noise_multiplier,
        max_grad_norm=defences.dp_max_grad_norm,
        sampling_rate=sampling_rate,
        updates=update_count,
    )


class PrivateUpdates:
    """Each record has its own backward passes, so its gradient is exact for any architecture and tied weights.

    The guarantee requires the batches and the noise to be secret, so the operating system seeds both at each update.
    """

    def __init__(
        self,
        objective: Objective,
        optimizer: torch.optim.Optimizer,
        examples_by_record: Sequence[Sequence[Document]],
        recipe: TrainingSettings,
        plan: PrivacyPlan,
        goldfish: int | None,
    ) -> None:
        context, optimizers = get_distributed_context(), _import_opacus().optimizers
        self._objective, self._recipe, self._sampling_rate = objective, recipe, plan["sampling_rate"]
        self._goldfish = goldfish
        self._local_records = examples_by_record[context.rank :: context.world_size]
        self._optimizer = (optimizers.DistributedDPOptimizer if context.world_size > 1 else optimizers.DPOptimizer)(
            optimizer,
            noise_multiplier=plan["noise_multiplier"],
            max_grad_norm=plan["max_grad_norm"],
            expected_batch_size=self._sampling_rate * len(examples_by_record) / context.world_size,
            generator=torch.Generator(objective.model.weights_handle.device),
            secure_mode=True,
        )
        self.count_per_epoch = plan["updates"] // recipe.epochs

    def apply(self, update_index: int) -> float:
        draws = np.random.default_rng().random(len(self._local_records))
        losses = [
            self._add_clipped_gradient(self._local_records[index], str(update_index))
            for index in np.flatnonzero(draws < self._sampling_rate).tolist()
        ]
        # A last, empty batch adds the noise, even if no record was sampled.
        for weight in self._optimizer.params:
            weight.grad_sample = weight.new_empty(0, *weight.shape)
        self._optimizer.generator.manual_seed(secrets.randbits(64))
        self._optimizer.step()
        self._optimizer.zero_grad(set_to_none=True)
        return sum(losses) / self._optimizer.expected_batch_size

    def _add_clipped_gradient(self, examples: Sequence[Document], mask_stream: str) -> float:
        """All windows of a record are clipped together."""
        losses = iterate_losses(
            self._objective, examples, mask_stream, self._recipe, len(examples), DistributedContext(), self._goldfish
        )
        loss = sum(map(backpropagate_loss, losses))
        for weight in self._optimizer.params:
            weight.grad_sample = (torch.zeros_like(weight) if weight.grad is None else weight.grad)[None]
        self._optimizer.signal_skip_step()
        self._optimizer.step()
        self._optimizer.zero_grad(set_to_none=True)
        return loss
