"""Decides whether an audit during training shows that a gate is exceeded.

A failed gate is no reason to stop: it also fails when the run is inconclusive, as early steps often are, and one of
many estimates can exceed a limit by chance. So a lower confidence bound must exceed the limit. The audits of a training
run share `SIGNIFICANCE_LEVEL` in proportion to the steps that precede each, which needs no count of them in advance.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.metrics import epsilon, roc
from mimir_dlm_plugin.results.analysis import SIGNIFICANCE_LEVEL, Analysis
from mimir_dlm_plugin.results.canaries import get_single_copy_level, summarize_canaries
from mimir_dlm_plugin.settings.gates import Gate


def compute_audit_level(step_count: int, max_steps: int) -> float:
    """Return the error rate of an audit that comes `step_count` steps after the previous one."""
    return SIGNIFICANCE_LEVEL * min(1.0, step_count / max_steps)


def find_stop_reason(analysis: Analysis, gates: Sequence[Gate], level: float) -> str | None:
    """If no metric is above its limit, the probability that this returns a reason is at most `level`."""
    for gate in gates if level else ():
        bound, source = max(_iterate_lower_bounds(analysis, gate, level / len(gates)), default=(0.0, ""))
        if bound > gate.limit:
            metric = "auc" if gate.metric.startswith("auc") else gate.metric
            return f"The {metric} of {source} is at least {bound:.3f}, above the limit of {gate.limit:g}."
    return None


def find_unreachable_gates(
    gates: Sequence[Gate], member_count: int, nonmember_count: int, attack_count: int, level: float
) -> list[Gate]:
    """Return the gates at which `find_stop_reason` would not stop even for an attack with perfect scores."""
    scores = np.arange(member_count) + 1.0, -np.arange(nonmember_count)
    return [
        gate
        for gate in gates
        if _compute_lower_bound(gate, *scores, level / len(gates) / 2 / attack_count) <= gate.limit
    ]


def _iterate_lower_bounds(analysis: Analysis, gate: Gate, level: float) -> Iterator[tuple[float, str]]:
    """Yield bounds that hold together with a probability of 1 - `level`, each with the key of its attack."""
    # Whole texts get one half. The other half is for the canaries or the windows.
    level /= 2
    if gate.metric == "epsilon":
        groups = [(analysis.epsilon_attacks, len(analysis.epsilon_attacks))]
        if canaries := get_single_copy_level(summarize_canaries(analysis.run.canaries, level)):
            yield canaries.epsilon, "the canaries"
    else:
        # The significant windows were selected from all windows, so each of those counts as a test.
        results = analysis.run.attacks.values()
        window_count = sum(len(result.window_scores or ()) + bool(result.window) for result in results)
        groups = [(analysis.tested_attacks, len(analysis.tested_attacks)), (analysis.significant_windows, window_count)]
    for attacks, test_count in groups:
        for attack in attacks:
            if attack.members and attack.nonmembers:
                scores = attack.member_scores, attack.nonmember_scores
                yield _compute_lower_bound(gate, *scores, level / test_count), attack.key


def _compute_lower_bound(gate: Gate, members: Array, nonmembers: Array, level: float) -> float:
    if gate.metric == "epsilon":
        return epsilon.compute_lower_bound(members, nonmembers, level)
    if gate.fpr is not None:
        return roc.compute_tpr_lower_bound(members, nonmembers, gate.fpr, level)
    return roc.estimate_auc(members, nonmembers, tail_probability=level).low
