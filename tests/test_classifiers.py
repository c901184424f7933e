"""Classifiers on attack features, and their cross-validation."""

import json
from dataclasses import asdict

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from mimir_dlm_plugin.classifiers import cross_validation, estimators


def create_feature_table(size=240, signal=2.0):
    rng = np.random.default_rng(0)
    labels = np.arange(size) % 2
    features = rng.normal(size=(size, 4)) * [1, 1, 100, 100] + np.outer(labels, [signal, 0, 0, 0])
    return cross_validation.FeatureTable(
        ["a/0", "a/1", "b/0", "b/1"], features, labels, [f"{key:x}" for key in rng.integers(2**60, size=size)]
    )


@pytest.mark.parametrize("classifier_name", estimators.CLASSIFIER_TYPES)
def test_classifier_learns_a_signal_but_not_noise_and_round_trips_through_json(classifier_name):
    for table, min_auc, max_auc in (
        (create_feature_table(), 0.85, 1),
        (create_feature_table(30, 4), 0.85, 1),
        (create_feature_table(signal=0), 0.38, 0.6),
    ):
        assert (
            min_auc
            < roc_auc_score(table.labels, cross_validation.predict_out_of_fold(table, classifier_name, 0))
            <= max_auc
        )
    fitted = estimators.fit_classifier(classifier_name, table.features, table.labels, 0)
    deserialized = estimators.Classifier(**json.loads(json.dumps(asdict(fitted))))
    assert np.array_equal(fitted.score(table.features), deserialized.score(table.features))


@pytest.mark.parametrize(
    ("classifier_name", "estimator"),
    [("logistic", LogisticRegression()), ("mlp", MLPClassifier((256, 128, 64), early_stopping=True, random_state=0))],
)
def test_serialized_classifier_predicts_as_scikit_learn(classifier_name, estimator):
    table = create_feature_table()
    expected = (
        make_pipeline(StandardScaler(), estimator).fit(table.features, table.labels).predict_proba(table.features)
    )
    actual = estimators.fit_classifier(classifier_name, table.features, table.labels, 0).score(table.features)
    np.testing.assert_allclose(1 / (1 + np.exp(-actual)), expected[:, 1], atol=1e-6)


@pytest.mark.parametrize("classifier_name", estimators.CLASSIFIER_TYPES)
@pytest.mark.parametrize("member_count", [30, 120])
def test_classifier_learns_from_imbalanced_classes(classifier_name, member_count):
    rng, labels = np.random.default_rng(0), (np.arange(10 * member_count) < member_count).astype(int)
    train_features, test_features = (
        rng.normal(size=(len(labels), 20)) + np.outer(labels, np.arange(20) < 4) * 0.7 for _ in range(2)
    )
    assert (
        roc_auc_score(
            labels, estimators.fit_classifier(classifier_name, train_features, labels, 0).score(test_features)
        )
        > 0.68
    )


def test_passages_of_one_document_share_a_fold_and_folds_are_stratified():
    documents = create_feature_table(100, signal=0)
    table = cross_validation.FeatureTable(
        documents.names, np.tile(documents.features, (5, 1)), np.tile(documents.labels, 5), documents.keys * 5
    )
    folds = cross_validation.assign_folds(table.labels, table.keys)
    assert (folds.reshape(5, 100) == folds[:100]).all()
    assert np.bincount(folds * 2 + table.labels).tolist() == [50] * 10
    assert roc_auc_score(table.labels, cross_validation.predict_out_of_fold(table, "xgboost", 0)) < 0.65


def test_importance_is_high_only_for_the_informative_feature_group():
    table = create_feature_table()
    auc_drop_by_group = cross_validation.compute_group_importance(
        table, "logistic", 0, cross_validation.predict_out_of_fold(table, "logistic", 0)
    )
    assert auc_drop_by_group["a"][1] > 0.25
    assert abs(auc_drop_by_group["b"][0]) < 0.03
