"""Measures the models' losses on a sample, to infer a training setting that no file records."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mimir_dlm_plugin.attacks.loss import Loss
from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.query import REFERENCE, TARGET
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.engine.executor import QueryExecutor
from mimir_dlm_plugin.engine.measurement import measure_jobs
from mimir_dlm_plugin.engine.scheduler import Job
from mimir_dlm_plugin.models.model import Model
from mimir_dlm_plugin.runs.controls import UntunedLoss


class Losses(NamedTuple):
    target: Array
    gain: Array
    """The reference's loss minus the target's."""


def measure_losses(documents: Sequence[Document], models: Mapping[str, Model], executor: QueryExecutor) -> Losses:
    """With no reference, the gain is over a loss of 0. A model with a causal mode has the mean of both modes."""
    losses = _measure_losses_in_one_mode(documents, models, executor)
    if (causal_encoder := models[TARGET].encoder.causal_view) is models[TARGET].encoder:
        return losses
    causal_documents = [replace(document, encoder=causal_encoder) for document in documents]
    return Losses(*np.mean([losses, _measure_losses_in_one_mode(causal_documents, models, executor)], axis=0))


def _measure_losses_in_one_mode(
    documents: Sequence[Document], models: Mapping[str, Model], executor: QueryExecutor
) -> Losses:
    attacks = {TARGET: Loss(), REFERENCE: UntunedLoss()}
    jobs = [Job(role, attacks[role], models, dict(enumerate(documents))) for role in models]
    log_likelihoods = {
        role: np.array([measurement.values[index] for index in range(len(documents))])
        for role, measurement in measure_jobs(jobs, range(len(documents)), executor.execute_queries).items()
    }
    return Losses(-log_likelihoods[TARGET], log_likelihoods[TARGET] - log_likelihoods.get(REFERENCE, 0))


def compute_z_score(differences: Array) -> float:
    return float(differences.mean() * math.sqrt(len(differences) - 1) / (differences.std() + 1e-9))
