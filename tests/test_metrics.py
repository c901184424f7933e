"""ROC estimates, conformal p-values and epsilon bounds, against reference implementations and simulations."""

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score, roc_curve

from mimir_dlm_plugin.metrics import conformal, epsilon, roc
from mimir_dlm_plugin.mimir_io.result_writer import compute_mimir_metrics


@pytest.mark.parametrize("seed", range(20))
def test_auc_and_tpr_match_scikit_learn_with_ties(seed):
    rng = np.random.default_rng(seed)
    members, nonmembers = (rng.integers(0, 12 + shift, rng.integers(1, 200)).astype(float) for shift in (3, 0))
    labels, scores = np.repeat([1, 0], [len(members), len(nonmembers)]), np.concatenate([members, nonmembers])
    fpr, tpr, _ = roc_curve(labels, scores, drop_intermediate=False)
    auc = roc.estimate_auc(members, nonmembers)
    assert auc.value == pytest.approx(roc_auc_score(labels, scores))
    assert 0 <= auc.low <= auc.value <= auc.high <= 1
    for max_fpr in (0, 0.01, 0.1, 0.29, 1):
        assert roc.estimate_tpr(members, nonmembers, max_fpr).value == pytest.approx(tpr[fpr <= max_fpr + 1e-12].max())


def test_metrics_that_mimir_miscomputes_have_their_correct_values():
    members = -np.repeat([-1, 0.5, 1000], [10, 40, 50])
    assert compute_mimir_metrics(members, -np.arange(100.0), [0.01, 0])["metrics"]["tpr_at_low_fpr"] == {
        "0.01": 0.5,
        "0": 0.1,
    }
    example = compute_mimir_metrics(-np.array([0.0, 1, 2, 9]), -np.array([3.0, 4, 5, 6]), [])
    assert example["pr_metrics"]["pr_auc"] == pytest.approx(0.866, abs=1e-3)
    assert example["metrics"]["bootstrap_roc_auc_mean"] == example["metrics"]["roc_auc"] == 0.75
    assert compute_mimir_metrics(np.zeros(4), np.zeros(4), [])["pr_metrics"]["pr_auc"] == 0.5
    assert compute_mimir_metrics(np.ones(1), np.zeros(1), [])["metrics"]["bootstrap_roc_auc_std"] == 0


def test_auc_standard_error_matches_the_bootstrap():
    rng = np.random.default_rng(0)
    scores = rng.normal(1, 2, 80), rng.normal(0, 1, 120)
    bootstrap = stats.bootstrap(
        scores,
        lambda members, nonmembers: np.mean(members[:, None] > nonmembers),
        n_resamples=3000,
        method="basic",
        rng=rng,
    )
    assert roc.compute_auc_and_error(*scores)[1] == pytest.approx(bootstrap.standard_error, rel=0.05)


@pytest.mark.parametrize(
    ("sample_size", "shift", "scale", "max_auc_width"),
    [(15, 0, 1, 0.5), (15, 3, 1, 0.3), (200, 1, 1, 0.15), (200, 1, 3, 0.15)],
)
def test_intervals_have_nominal_coverage_and_the_auc_interval_is_narrow(sample_size, shift, scale, max_auc_width):
    rng, is_covered = np.random.default_rng(0), []
    true_auc = stats.norm.cdf(shift / np.hypot(1, scale))
    true_tpr = stats.norm.sf(stats.norm.isf(0.1), shift, scale)
    for _ in range(300):
        scores = rng.normal(shift, scale, sample_size), rng.normal(0, 1, sample_size)
        auc, tpr = roc.estimate_auc(*scores), roc.estimate_tpr(*scores, 0.1)
        is_covered.append([auc.low <= true_auc <= auc.high, tpr.low <= true_tpr <= tpr.high])
        assert auc.high - auc.low < max_auc_width
    np.testing.assert_array_less(0.92, np.mean(is_covered, axis=0))


@pytest.mark.parametrize("scale", [1, 3])
def test_tpr_interval_is_narrow_on_200_texts_per_side(scale):
    rng = np.random.default_rng(0)
    estimates = [roc.estimate_tpr(rng.normal(1, scale, 200), rng.normal(0, 1, 200), 0.1) for _ in range(50)]
    assert np.mean([estimate.high - estimate.low for estimate in estimates]) < 0.3


def test_perfect_auc_on_a_small_sample_has_a_wide_interval():
    assert roc.estimate_auc(np.arange(5.0) + 10, np.arange(5.0)).low < 0.8


def test_required_nonmember_count_for_a_false_positive_rate():
    assert [roc.count_required_nonmembers(fpr) for fpr in (0.01, 0.001)] == [299, 2995]


def test_paired_test_has_nominal_size_and_high_power():
    rng, null_rejections, shifted_rejections = np.random.default_rng(0), [], []
    for _ in range(400):
        latent_scores = rng.normal(1, 1, 100), rng.normal(0, 1, 100)
        first, second = ([side + rng.normal(0, 0.2, 100) for side in latent_scores] for _ in range(2))
        null_rejections.append(roc.compute_paired_difference(first, second)[1] < 0.05)
        shifted_rejections.append(roc.compute_paired_difference((first[0] + 0.2, first[1]), second)[1] < 0.05)
    assert 0.02 < np.mean(null_rejections) < 0.08
    assert np.mean(shifted_rejections) > 0.85


def test_leak_test_has_nominal_size_and_detects_a_few_memorised_texts_at_chance_auc():
    rng = np.random.default_rng(0)
    null_p_values = [roc.compute_leak_p_value(rng.normal(size=300), rng.normal(size=300)) for _ in range(300)]
    assert np.mean(np.array(null_p_values) < 0.05) < 0.07
    members, nonmembers = np.append(rng.normal(size=985), np.full(15, 9.0)), rng.normal(size=1000)
    assert roc.estimate_auc(members, nonmembers).low < 0.5
    assert roc.compute_leak_p_value(members, nonmembers) < 1e-3


def test_conformal_p_values_equal_closed_form():
    assert conformal.compute_p_values(np.array([9.0, 2, 0]), np.array([1.0, 2, 3])).tolist() == [0.25, 0.75, 1]


def test_conformal_error_rates_and_member_fraction_are_calibrated():
    rng, false_positives, false_discoveries, fractions = np.random.default_rng(0), [], [], []
    for _ in range(400):
        scores, nonmember_scores = np.append(rng.normal(4, 1, 60), rng.normal(size=140)), rng.normal(size=300)
        p_values = conformal.compute_p_values(scores, nonmember_scores)
        flagged = conformal.adjust_p_values(p_values) <= 0.1
        false_positives.append(np.mean(p_values[60:] <= 0.05))
        false_discoveries.append(flagged[60:].sum() / max(flagged.sum(), 1))
        fractions.append(conformal.estimate_member_fraction(scores, nonmember_scores))
        assert flagged[:60].mean() > 0.8
    assert np.mean(false_positives) == pytest.approx(0.05, abs=0.004)
    assert np.mean(false_discoveries) == pytest.approx(0.1 * 0.7, abs=0.01)
    assert np.mean([fraction.value for fraction in fractions]) == pytest.approx(0.3, abs=0.02)
    assert np.mean([fraction.low <= 0.3 <= fraction.high for fraction in fractions]) > 0.92


def test_epsilon_matches_the_papers_worked_examples():
    assert epsilon.compute_bound_from_guesses(100, 100, 75, 0.05, delta=0) == pytest.approx(0.702, abs=1e-3)
    assert epsilon.compute_bound_from_guesses(100, 100, 75, 0.05, delta=1e-4) == pytest.approx(0.699, abs=1e-3)
    assert epsilon.compute_bound_from_guesses(1000, 100, 75, 0.05, delta=1e-4) == pytest.approx(0.673, abs=1e-3)


def test_epsilon_lower_bound_does_not_exceed_the_laplace_mechanisms_epsilon():
    rng, bounds = np.random.default_rng(0), []
    for _ in range(40):
        is_member = rng.random(1000) < 0.5
        scores = is_member + rng.laplace(size=1000)
        bounds.append(epsilon.compute_lower_bound(scores[is_member], scores[~is_member]))
    assert np.mean(np.array(bounds) > 1) <= 0.05
    assert np.mean(bounds) > 0.5
    assert epsilon.compute_lower_bound(np.zeros(50), np.zeros(50)) == 0
