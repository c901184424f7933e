"""The rule by which a gate stops training, on synthetic scores."""

import numpy as np
import pytest
from scipy import stats
from support.scores import create_normal_quantiles, create_result, create_summary

from mimir_dlm_plugin.metrics import roc
from mimir_dlm_plugin.results.stopping import compute_audit_level, find_stop_reason, find_unreachable_gates
from mimir_dlm_plugin.settings.gates import parse_gates


def find_reason(gate, members, nonmembers, level):
    summary = create_summary(len(members), fail_above=gate, update=create_result(members, nonmembers))
    return find_stop_reason(summary, parse_gates(gate), level)


@pytest.mark.parametrize("gate", ["auc=0.6", "tpr@10%=0.2", "epsilon=0.3"])
def test_clear_leak_stops_training_and_chance_or_constant_scores_do_not(gate):
    nonmembers, level = create_normal_quantiles(200), compute_audit_level(10, 100)
    assert "above the limit" in find_reason(gate, nonmembers + 2, nonmembers, level)
    assert find_reason(gate, nonmembers, nonmembers, level) is None
    assert find_reason(gate, np.zeros(200), np.zeros(200), level) is None


def test_evidence_that_stops_a_single_audit_does_not_stop_one_of_many():
    scores = create_normal_quantiles(200, shift=0.65), create_normal_quantiles(200)
    assert find_reason("auc=0.6", *scores, compute_audit_level(100, 100))
    assert not find_reason("auc=0.6", *scores, compute_audit_level(1, 100))
    assert sum(compute_audit_level(step_count, 100) for step_count in (0, 30, 30, 30, 10)) == pytest.approx(0.05)


def test_tpr_lower_bound_holds_its_error_rate_and_matches_the_sampled_interval():
    rng, true_tpr = np.random.default_rng(0), stats.norm.sf(stats.norm.isf(0.1) - 1)
    samples = [(rng.normal(1, size=100), rng.normal(size=100)) for _ in range(300)]
    assert np.mean([roc.compute_tpr_lower_bound(*sample, 0.1, 0.1) > true_tpr for sample in samples]) <= 0.1
    expected = roc.estimate_tpr(*samples[0], 0.1).low
    assert roc.compute_tpr_lower_bound(*samples[0], 0.1, 0.025) == pytest.approx(expected, abs=0.02)


def test_gate_that_perfect_scores_cannot_reach_is_identified():
    gates = parse_gates("auc=0.6,tpr@1%=0.05")
    assert find_unreachable_gates(gates, 200, 200, 1, 0.005) == gates[1:]
    assert not find_reason("tpr@1%=0.05", np.ones(200), np.zeros(200), 0.005)
    assert not find_unreachable_gates(gates, 2000, 2000, 1, 0.005)
