"""Paired tests between checkpoints, and the selection of a checkpoint, on synthetic scores."""

import numpy as np
import pytest
from scipy import stats
from support.scores import create_normal_quantiles, create_result, create_summary

from mimir_dlm_plugin.metrics import roc
from mimir_dlm_plugin.results.identity import RunIdentity
from mimir_dlm_plugin.results.sweep_analysis import analyze_sweep

SIZE = 400


def get_shift(auc):
    return np.sqrt(2) * stats.norm.ppf(auc)


def create_run(step, auc, loss, *, gate=None, rng=None, source="wiki", seed=0, model="lora"):
    members, nonmembers = rng.normal(size=(2, SIZE)) if rng else [create_normal_quantiles(SIZE)] * 2
    run = create_summary(SIZE, fail_above=gate, update=create_result(members + get_shift(auc), nonmembers)).run
    run.identity = RunIdentity(model, step, source, seed)
    run.held_out_loss = {"target": [None] * SIZE + (loss + np.random.default_rng(step).normal(0, 0.01, SIZE)).tolist()}
    return run


def analyze_runs(*runs):
    return analyze_sweep({str(run.identity): run for run in runs})


def test_series_are_in_step_order_and_neighbours_are_tested_in_pairs():
    runs = [create_run(100, 0.7, 2.0), create_run(20, 0.5, 2.0), create_run(3, 0.5, 3.0)]
    (series,) = analyze_runs(*runs).series
    assert [point.identity.step for point in series.points] == [3, 20, 100]
    first, second = series.neighbour_tests
    assert (first.auc_change.is_significant, first.loss_change.is_significant) == (False, True)
    assert (second.auc_change.is_significant, second.loss_change.is_significant) == (True, False)
    assert second.auc_change.difference.value == pytest.approx(0.2, abs=0.01)
    expected = stats.ttest_rel(*(run.held_out_loss["target"][SIZE:] for run in runs[:2]))
    assert second.loss_change.p_value == pytest.approx(min(1, 2 * expected.pvalue))


@pytest.mark.parametrize(
    ("gate", "expected_step"),
    [(None, 2), ("auc=0.8", 3), ("auc=0.71", 2), ("auc_low=0.5", 2), ("tpr@10%=0.5", 3), ("auc=0.51", None)],
)
def test_lowest_loss_within_the_gates_is_selected(gate, expected_step):
    checkpoints = [(1, 0.5, 3.0), (2, 0.5, 2.0), (3, 0.7, 1.0), (4, 0.9, 0.5), (5, 0.5, 2.5)]
    sweep = analyze_runs(*(create_run(*checkpoint, gate=gate) for checkpoint in checkpoints))
    assert (sweep.selected and sweep.selected.step) == expected_step
    assert any("No gate was given" in line for line in sweep.selection.details) == (gate is None)


def test_checkpoint_must_pass_on_every_source_and_seed():
    runs = [create_run(1, 0.5, 3.0), create_run(1, 0.5, 3.0, seed=1), create_run(2, 0.5, 2.0)]
    assert analyze_runs(*runs).selected.step == 1
    assert analyze_runs(*runs, create_run(2, 0.8, 2.0, seed=1)).selected.step == 1
    assert analyze_runs(*runs, create_run(2, 0.5, 2.0, seed=1)).selected.step == 2


def test_invalid_or_incomparable_runs_are_not_selected():
    first, second = create_run(1, 0.5, 3.0), create_run(2, 0.5, 2.0)
    second.data["tokens"] = "other tokens"
    sweep = analyze_runs(first, second)
    assert sweep.selected is sweep.series[0].neighbour_tests[0].loss_change is None
    assert "not comparable" in sweep.selection.headline
    second.references["base"]["relation"] = "unrelated"
    assert analyze_runs(first, second).selected.step == 1
    assert analyze_runs(first, create_run(2, 0.5, 2.0, gate="auc=0.9")).selected.step == 2
    first.held_out_loss = {}
    assert analyze_runs(first).selected is None


def test_rate_of_selecting_a_checkpoint_above_the_limit_is_controlled():
    """The least favourable case: 6 independent checkpoints, each just above the limit."""
    rng, trial_count, selected_count, passed_count = np.random.default_rng(0), 60, 0, 0
    for _ in range(trial_count):
        sweep = analyze_runs(*(create_run(step, 0.6001, 1 / step, gate="auc=0.6", rng=rng) for step in range(1, 7)))
        selected_count += sweep.selected is not None
        passed_count += any(point.summary.gates[0].passed for point in sweep.points)
    assert selected_count <= stats.binom.ppf(0.95, trial_count, 0.05)
    # Selecting any checkpoint that passes its own gate would almost always be wrong.
    assert passed_count > 0.9 * trial_count


def test_upper_bounds_hold_their_tail_probability():
    rng, shift, level, trial_count = np.random.default_rng(0), get_shift(0.6), 0.01, 1000
    tpr, miss_counts = stats.norm.sf(stats.norm.isf(0.1) - shift), np.zeros(2)
    for members, nonmembers in rng.normal(size=(trial_count, 2, 100)) + np.array([[shift], [0]]):
        miss_counts += [
            roc.estimate_auc(members, nonmembers, tail_probability=level).high < 0.6,
            roc.compute_tpr_upper_bound(members, nonmembers, 0.1, level) < tpr,
        ]
    assert 0 < miss_counts.max() <= stats.binom.ppf(0.95, trial_count, level)
    expected = roc.estimate_tpr(members, nonmembers, 0.1).high
    assert roc.compute_tpr_upper_bound(members, nonmembers, 0.1, 0.025) == pytest.approx(expected, abs=0.01)
