"""The classifiers of learned attacks, with the trajectory paper's settings. Each serializes to JSON."""

import importlib.util
import json
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy import lightgbm
lazy import xgboost
lazy from sklearn.exceptions import ConvergenceWarning
lazy from sklearn.linear_model import LogisticRegression
lazy from sklearn.neural_network import MLPClassifier
lazy from sklearn.preprocessing import StandardScaler
lazy from sklearn.utils.class_weight import compute_sample_weight
lazy from threadpoolctl import threadpool_limits

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.types import Array

CLASSIFIER_TYPES = ("xgboost", "mlp", "lightgbm", "logistic", "forest")


@dataclass(frozen=True)
class Classifier:
    kind: str
    mean: list[float]
    scale: list[float]
    state: Any

    def score(self, features: Array) -> Array:
        """Return log odds, which avoid the ties of probabilities that round to 1."""
        inputs = (features - np.array(self.mean)) / np.array(self.scale)
        if self.kind in ("xgboost", "forest"):
            booster = xgboost.Booster(model_file=bytearray(json.dumps(self.state).encode()))
            return booster.predict(xgboost.DMatrix(inputs), output_margin=True).astype(np.float64)
        if self.kind == "lightgbm":
            return lightgbm.Booster(model_str=self.state).predict(inputs, raw_score=True)
        for weights, bias in self.state[:-1]:
            inputs = np.maximum(inputs @ np.array(weights) + bias, 0)
        return (inputs @ np.array(self.state[-1][0]) + self.state[-1][1])[:, 0]


def check_installed(classifier_type: str) -> None:
    if classifier_type == "lightgbm" and importlib.util.find_spec("lightgbm") is None:
        raise AuditError("classifier=lightgbm requires the optional package lightgbm. Run `pip install lightgbm`.")


def fit_classifier(classifier_type: str, features: Array, labels: Array, seed: int) -> Classifier:
    """Fit the scaler and the classifier together, so that the scaler never uses a held-out fold."""
    scaler = StandardScaler().fit(features.astype(np.float64))
    fit = {
        "xgboost": _fit_xgboost,
        "forest": _fit_forest,
        "lightgbm": _fit_lightgbm,
        "mlp": _fit_mlp,
        "logistic": _fit_logistic,
    }[classifier_type]
    state = fit(scaler.transform(features.astype(np.float64)), labels, seed % 2**31)
    return Classifier(classifier_type, scaler.mean_.tolist(), scaler.scale_.tolist(), state)


def _fit_trees(features: Array, labels: Array, round_count: int, **parameters: Any) -> Any:
    # Use one thread for small tables, where contention for a busy core outweighs the parallel speedup.
    parameters |= {"objective": "binary:logistic", "nthread": 1 if features.size < 1_000_000 else 0}
    booster = xgboost.train(parameters, xgboost.DMatrix(features, labels, nthread=1), round_count)
    return json.loads(booster.save_raw("json"))


def _fit_xgboost(features: Array, labels: Array, seed: int) -> Any:
    return _fit_trees(features, labels, round_count=200, max_depth=4, eta=0.05, subsample=0.8, seed=seed)


def _fit_forest(features: Array, labels: Array, seed: int) -> Any:
    """Fit 100 trees of depth 2, sampling rows per tree and the square root of the feature count per split."""
    column_fraction = features.shape[1] ** -0.5
    return _fit_trees(
        features,
        labels,
        round_count=1,
        num_parallel_tree=100,
        max_depth=2,
        eta=1,
        subsample=0.632,
        colsample_bynode=column_fraction,
        seed=seed,
    )


def _fit_lightgbm(features: Array, labels: Array, seed: int) -> Any:
    parameters = {
        "objective": "binary",
        "max_depth": 5,
        "num_leaves": 31,
        "learning_rate": 0.05,
        "bagging_fraction": 0.8,
        "bagging_freq": 1,
        # The default of 20 would prevent every split on a small set, and so report no leak.
        "min_data_in_leaf": int(np.clip(len(labels) // 10, 1, 20)),
        "seed": seed,
        "deterministic": True,
        "num_threads": 1,
        "verbosity": -1,
    }
    return lightgbm.train(parameters, lightgbm.Dataset(features, labels), 300).model_to_string()


def _fit_mlp(features: Array, labels: Array, seed: int) -> Any:
    # Early stopping holds out 10% of the rows, which is too few if a class is small.
    use_early_stopping = bool(np.bincount(labels).min() >= 100)
    network = MLPClassifier((256, 128, 64), max_iter=300, early_stopping=use_early_stopping, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning), threadpool_limits(1):
        # Early stopping uses accuracy, which favours an untrained network unless the classes have equal weight.
        network.fit(features, labels, sample_weight=compute_sample_weight("balanced", labels))
    return [
        (weights.tolist(), bias.tolist()) for weights, bias in zip(network.coefs_, network.intercepts_, strict=True)
    ]


def _fit_logistic(features: Array, labels: Array, seed: int) -> Any:
    model = LogisticRegression(max_iter=2000).fit(features, labels)
    return [(model.coef_.T.tolist(), model.intercept_.tolist())]
