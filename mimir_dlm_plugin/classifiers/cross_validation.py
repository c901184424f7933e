"""Out-of-fold scores for a learned attack that is trained on the target's membership labels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mimir_dlm_plugin.classifiers import estimators
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.metrics import roc

FOLD_COUNT = 5


@dataclass(frozen=True)
class FeatureTable:
    """One row per passage."""

    names: Sequence[str]
    features: Array
    labels: Array
    keys: Sequence[str]
    """A hash of the passage's whole record. Rows with equal keys are assigned to the same fold."""

    @property
    def groups(self) -> dict[str, list[int]]:
        groups: dict[str, list[int]] = {}
        for column, name in enumerate(self.names):
            groups.setdefault(name.partition("/")[0], []).append(column)
        return groups


def assign_folds(labels: Array, keys: Sequence[str]) -> Array:
    """Return stratified fold indices that depend on the keys and not on the order of the rows."""
    unique_keys, record_indices = np.unique(np.array(keys, np.bytes_), return_inverse=True)
    record_labels = np.zeros(len(unique_keys), dtype=int)
    np.maximum.at(record_labels, record_indices, labels)
    folds = np.empty(len(unique_keys), dtype=int)
    folds[np.argsort(record_labels, kind="stable")] = np.arange(len(unique_keys)) % FOLD_COUNT
    return folds[record_indices]


def predict_out_of_fold(
    table: FeatureTable, classifier_type: str, seed: int, excluded_columns: Sequence[int] = ()
) -> Array:
    order = np.lexsort((table.labels, np.array(table.keys, np.bytes_)))
    features, labels = np.delete(table.features, list(excluded_columns), axis=1)[order], table.labels[order]
    folds = assign_folds(table.labels, table.keys)[order]
    scores = np.empty(len(order))
    for fold in np.unique(folds):
        is_held_out = folds == fold
        classifier = estimators.fit_classifier(classifier_type, features[~is_held_out], labels[~is_held_out], seed)
        scores[order[is_held_out]] = classifier.score(features[is_held_out])
    return scores


def compute_group_importance(
    table: FeatureTable, classifier_type: str, seed: int, scores: Array
) -> dict[str, list[float]]:
    """For each feature group, return the AUC decrease without it, and its interval. `scores` uses all groups."""

    def split_by_label(values: Array) -> tuple[Array, Array]:
        return values[table.labels == 1], values[table.labels == 0]

    if len(table.groups) <= 1:
        return {}
    importance = {}
    for group, columns in table.groups.items():
        ablated_scores = predict_out_of_fold(table, classifier_type, seed, excluded_columns=columns)
        auc_difference, _ = roc.compute_paired_difference(split_by_label(scores), split_by_label(ablated_scores))
        importance[group] = list(auc_difference)
    return importance


def compute_feature_curves(table: FeatureTable) -> dict[str, list[list[float]]]:
    """For each feature named "group/number", return the mean and its standard error by class, non-members first."""

    def compute_mean_and_error(values: Array) -> list[float]:
        return [float(values.mean()), float(values.std() / len(values) ** 0.5)]

    return {
        name: [compute_mean_and_error(table.features[table.labels == label, column]) for label in (0, 1)]
        for column, name in enumerate(table.names)
        if name.partition("/")[2].replace(".", "", 1).isdigit()
    }
