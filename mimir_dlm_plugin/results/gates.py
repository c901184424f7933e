"""Evaluates the gates. A gate passes only if its metric is within the limit and the run could have exceeded it."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.metrics import epsilon, roc
from mimir_dlm_plugin.results import findings, validity
from mimir_dlm_plugin.results.analysis import Analysis
from mimir_dlm_plugin.results.canaries import get_single_copy_level
from mimir_dlm_plugin.results.schema import RunRecord
from mimir_dlm_plugin.results.verdict import LEAK, MAX_AUC_UPPER_BOUND, NO_LEAK_FOUND, Verdict
from mimir_dlm_plugin.settings.gates import Gate, parse_gates

_AUC_METRICS = ("auc", "auc_low", "auc_high")


@dataclass(frozen=True)
class GateResult:
    metric: str
    limit: float
    value: float | None
    passed: bool
    reason: str | None
    """Why the gate failed, or None if it passed."""

    @classmethod
    def create(cls, gate: Gate, value: float | None, limitation: str | None) -> Self:
        """`limitation` is why the run could not have shown a value above the limit, if there is a reason."""
        reason = limitation and f"{gate.metric}={gate.limit:g} is not passed: {limitation}"
        if value is None:
            reason = f"{gate.metric} cannot be computed from this run's attacks."
        elif value > gate.limit:
            reason = f"{gate.metric} is {value:.4g}, above the limit of {gate.limit:g}."
        return cls(gate.metric, gate.limit, value=value, passed=reason is None, reason=reason)


def validate_gates(run: RunRecord, *, has_canaries: bool = False) -> None:
    for gate in parse_gates(run.settings["fail_above"]):
        if gate.metric == "extracted":
            raise AuditError("--fail_above extracted is a metric of `extract`, and of `run` with --members alone.")
        if gate.metric in (("share", "flagged") if run.labelled else ("epsilon",)):
            required_command, command = ("score", "run") if run.labelled else ("run", "score")
            raise AuditError(f"--fail_above {gate.metric} is a metric of `{required_command}`, not of `{command}`.")
        if gate.metric == "epsilon" and not (run.data["random_assignment"] or has_canaries):
            raise AuditError("--fail_above epsilon requires membership assigned at random; see --random_assignment.")


def evaluate_gates(analysis: Analysis, verdict: Verdict) -> list[GateResult]:
    results = []
    for gate in parse_gates(analysis.run.settings.get("fail_above")):
        value, limitation = _compute_gate_value(gate, analysis), None
        if value is not None and value <= gate.limit:
            limitation = _find_validity_problem(analysis, verdict) or _find_power_limitation(gate, analysis)
        results.append(GateResult.create(gate, value, limitation))
    return results


def _compute_gate_value(gate: Gate, analysis: Analysis) -> float | None:
    """Return the highest value over every attack, scope and significant window."""
    attacks = [metrics for metrics in analysis.target_dependent_attacks if metrics.members and metrics.nonmembers]
    if gate.metric == "epsilon":
        canaries = get_single_copy_level(analysis.canaries)
        bounds = [analysis.epsilon, canaries.epsilon if canaries else None]
        return max((bound for bound in bounds if bound is not None), default=None)
    if not attacks:
        return None
    if gate.fpr is not None:
        return max(
            roc.estimate_tpr(metrics.member_scores, metrics.nonmember_scores, gate.fpr).value for metrics in attacks
        )
    if gate.metric in _AUC_METRICS:
        return max(metrics.auc[_AUC_METRICS.index(gate.metric)] for metrics in attacks)
    decision = analysis.decision
    if decision is None:
        return None
    return decision.share.value if gate.metric == "share" else decision.flagged_count


def _find_validity_problem(analysis: Analysis, verdict: Verdict) -> str | None:
    problems = [*validity.find_configuration_errors(analysis), *validity.find_coverage_gaps(analysis)]
    if problems:
        return f"the set-up may hide a leak: {problems[0]}"
    if analysis.outliers:
        return findings.format_outliers(analysis)
    if verdict.kind not in (LEAK, NO_LEAK_FOUND):
        return f"the verdict is {verdict.kind!r}."
    return None


def _find_power_limitation(gate: Gate, analysis: Analysis) -> str | None:
    """Return why the sample is too small to show that the metric is above the limit, if it is."""
    member_count = min(metrics.members for metrics in analysis.tested_attacks)
    nonmember_count = min(metrics.nonmembers for metrics in analysis.tested_attacks)
    decision, is_detectable = analysis.decision, True
    if gate.fpr is not None:
        is_detectable = min(gate.fpr, gate.limit) > 0 and (
            nonmember_count >= roc.count_required_nonmembers(gate.fpr)
            and member_count >= roc.count_required_nonmembers(gate.limit)
        )
    elif gate.metric in _AUC_METRICS:
        # auc_low=0.5 requires only that no leak is significant, so apply the bound of "No leak found".
        limit = max(gate.limit, MAX_AUC_UPPER_BOUND) if gate.metric == "auc_low" else gate.limit
        is_detectable = roc.estimate_auc(np.zeros(max(member_count, 1)), np.zeros(max(nonmember_count, 1))).high < limit
    elif gate.metric == "epsilon":
        canaries = get_single_copy_level(analysis.canaries)
        is_detectable = canaries is not None and canaries.max_epsilon > gate.limit
        if analysis.epsilon_attacks:
            level = 0.05 / len(analysis.epsilon_attacks)
            is_detectable |= epsilon.compute_max_bound(member_count, nonmember_count, level) > gate.limit
    elif decision is not None and gate.metric == "flagged":
        flag_count = math.floor(gate.limit) + 1
        threshold = analysis.run.settings["fdr"] * flag_count / decision.candidate_count
        is_detectable = flag_count <= decision.candidate_count and 1 / (decision.nonmembers + 1) <= threshold
    elif decision is not None:
        is_detectable = decision.share.high - decision.share.value <= gate.limit
    if is_detectable:
        return None
    return f"{member_count:,} texts and {nonmember_count:,} non-members are too few to detect a value just above it."
