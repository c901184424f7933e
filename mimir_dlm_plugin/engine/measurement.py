"""Collects the attacks' return values into scores or feature arrays."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mimir_dlm_plugin.core.attack import Attack, LearnedAttack
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.token_scores import TokenScore, compute_window_scores
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.engine.bound_query import ExecuteQueries
from mimir_dlm_plugin.engine.scheduler import Job, TaskResult, run_jobs
from mimir_dlm_plugin.engine.value_checks import convert_features, convert_score


@dataclass
class Measurement:
    """One job's output, by document index."""

    values: dict[int, Any] = field(default_factory=dict)
    """A score, or an array of features."""
    window_scores: dict[int, Array] = field(default_factory=dict)
    """For an attack that returns a `TokenScore`, one value for each of `WINDOW_NAMES`."""
    feature_names: tuple[str, ...] = ()
    pass_counts: Counter[str] = field(default_factory=Counter)
    """By role, as if the attack ran alone."""
    unaggregated_values: dict[int, Any] = field(default_factory=dict)
    """For an attack that overrides `aggregate`, the return values of `measure`."""

    def add(self, result: TaskResult) -> None:
        job, index, value, pass_counts = result
        self.pass_counts.update(pass_counts)
        if type(job.attack).aggregate is Attack.aggregate:
            self._add_score(job, index, value)
        else:
            self.unaggregated_values[index] = value

    def aggregate(self, job: Job) -> None:
        """Convert `unaggregated_values` to scores. The measurements of all processes must be merged first."""
        if self.unaggregated_values:
            for index, score in aggregate_values(job, self.unaggregated_values).items():
                self._add_score(job, index, score)
            self.unaggregated_values = {}

    def _add_score(self, job: Job, index: int, value: Any) -> None:
        if isinstance(job.attack, LearnedAttack):
            self.values[index] = convert_features(job.key, value)
            self.feature_names = self.feature_names or tuple(value)
            if tuple(value) != self.feature_names:
                raise AuditError(f"The attack {job.key} must return the same features for every text.")
            return
        self.values[index] = convert_score(job.key, value)
        if isinstance(value, TokenScore):
            self.window_scores[index] = compute_window_scores(value, job.documents[index])

    def merge(self, other: Measurement) -> None:
        self.values.update(other.values)
        self.unaggregated_values.update(other.unaggregated_values)
        self.window_scores.update(other.window_scores)
        self.feature_names = self.feature_names or other.feature_names
        self.pass_counts.update(other.pass_counts)


def aggregate_values(job: Job, values: Mapping[int, Any]) -> dict[int, Any]:
    """Apply `Attack.aggregate` to the distinct documents' `values`, and return the score of each document index."""
    keys = {index: (job.documents[index].seed, job.documents[index].positions.tobytes()) for index in sorted(values)}
    # Records that are equal after truncation are represented by one whose selection is independent of the labels.
    indices = sorted(keys, key=lambda index: (job.documents[index].record_sha256, index), reverse=True)
    index_by_key = {keys[index]: index for index in indices}
    distinct_keys = sorted(index_by_key)
    scores = list(job.attack.aggregate([values[index_by_key[key]] for key in distinct_keys]))
    if len(scores) != len(distinct_keys):
        raise AuditError(
            f"aggregate() of the attack {job.key} returned {len(scores)} scores for {len(distinct_keys)} values."
        )
    score_by_key = dict(zip(distinct_keys, scores, strict=True))
    return {index: score_by_key[key] for index, key in keys.items()}


def score_documents(job: Job, execute: ExecuteQueries) -> dict[int, Any]:
    """Score all of `job.documents` in this process. A `TokenScore` is returned with its evidence."""
    values = {result.document_index: result.value for result in run_jobs([job], job.documents, execute)}
    return aggregate_values(job, values)


def measure_jobs(jobs: Sequence[Job], indices: Iterable[int], execute: ExecuteQueries) -> dict[str, Measurement]:
    measurements = {job.key: Measurement() for job in jobs}
    for result in run_jobs(jobs, indices, execute):
        measurements[result.job.key].add(result)
    return measurements
