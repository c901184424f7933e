"""Computes the verdict. "No leak found" requires a run that could have detected a leak."""

import re
from dataclasses import dataclass

from mimir_dlm_plugin.core.token_scores import LAST_TURN
from mimir_dlm_plugin.results import findings, validity
from mimir_dlm_plugin.results.analysis import Analysis
from mimir_dlm_plugin.results.findings import format_estimate
from mimir_dlm_plugin.results.set_differences import format_set_differences
from mimir_dlm_plugin.results.statistics import Metrics
from mimir_dlm_plugin.tokenization.scopes import is_prompt_scope

LEAK, DATA_DIFFER, NO_LEAK_FOUND, INCONCLUSIVE = "leak", "data differ", "no leak found", "inconclusive"
MAX_AUC_UPPER_BOUND = 0.6
"""For "No leak found", every attack's interval must end below this AUC."""


@dataclass(frozen=True)
class Verdict:
    kind: str
    headline: str
    details: list[str]
    has_validity_problems: bool = False
    """Whether the configuration may hide a leak from a sample of any size."""


def compute_verdict(analysis: Analysis) -> Verdict:
    errors, gaps = list(validity.find_configuration_errors(analysis)), list(validity.find_coverage_gaps(analysis))
    verdict_kind, headline = _select_headline(analysis, errors, gaps)
    problems = [f"Check the set-up: {error}" for error in errors if error not in headline]
    problems += [
        f"A stronger leak is not ruled out: {gap}" for gap in gaps if gap not in headline and gap not in errors
    ]
    if analysis.outliers and (outlier_message := findings.format_outliers(analysis)) not in headline:
        problems.append(outlier_message)
    if verdict_kind == DATA_DIFFER:
        problems += format_set_differences(analysis)
    details = [*problems, *findings.format_findings(analysis), *findings.format_warnings(analysis)]
    return Verdict(verdict_kind, headline, details, has_validity_problems=bool(errors or gaps))


def _select_headline(analysis: Analysis, errors: list[str], gaps: list[str]) -> tuple[str, str]:
    run, controls, decision = analysis.run, analysis.separating_controls, analysis.decision
    is_significant = bool(analysis.significant_attacks) or analysis.has_significant_flags
    control_names = " and ".join(f"{control.key} (AUC {control.auc.value:.3f})" for control in controls)
    # If the reference may be the tuned model, its loss can separate identically distributed sets.
    are_controls_explained = all(control.result.forward_passes for control in controls)
    if errors and are_controls_explained and (controls or not is_significant):
        alternative = f" If the models are right, the data differ: {control_names} can tell the two sets apart."
        return INCONCLUSIVE, f"Inconclusive: {errors[0]}{alternative if controls else ''}"
    if controls:
        return DATA_DIFFER, (
            f"The data differ: without seeing the target, {control_names} can tell the two sets apart, so "
            f"{'the AUC does' if run.labelled else 'these p-values do'} not prove a leak, nor rule one out. "
            "Draw both sets from one pool at random."
        )
    if is_significant:
        return LEAK, _format_leak(analysis)
    if analysis.outliers:
        return INCONCLUSIVE, f"Inconclusive: {findings.format_outliers(analysis)} Check whether training repeated them."
    if decision is not None and decision.flagged_count:
        return INCONCLUSIVE, "Inconclusive: some texts are flagged, but the set as a whole does not beat chance."
    if gaps:
        return INCONCLUSIVE, f"Inconclusive: {gaps[0]}"
    upper_bound = max(metrics.auc.high for metrics in analysis.tested_attacks)
    if upper_bound >= MAX_AUC_UPPER_BOUND:
        return INCONCLUSIVE, (
            f"Inconclusive: no attack clearly beats chance, but an AUC of up to {upper_bound:.2f} is not ruled out. "
            "Audit more texts."
        )
    unaudited_fields = run.data["coverage"]["unaudited_fields"]
    return NO_LEAK_FOUND, (
        f"No leak found: no attack beats chance, and each AUC is below {upper_bound:.2f} at 95% confidence. "
        "That is no proof of privacy: a stronger attack may still succeed."
        + (f" Not audited: {', '.join(unaudited_fields)}." if unaudited_fields else "")
    )


def select_best_attack(analysis: Analysis) -> Metrics:
    """Return the attack that the verdict "The model leaks" cites."""
    windows = analysis.significant_windows if analysis.searched_windows else []
    return max(
        [*analysis.significant_attacks, *windows] or [analysis.primary_attack], key=lambda metrics: metrics.auc.value
    )


def _format_leak(analysis: Analysis) -> str:
    best_attack = select_best_attack(analysis)
    location = ", through its prompts" if is_prompt_scope(best_attack.result.scope) else ""
    if best_attack.result.window == LAST_TURN:
        location += ", in the last turn of the conversations"
    elif best_attack.result.window is not None:
        window_type, length = re.split(r"(?<=\D)(?=\d)", best_attack.result.window)
        location += f", in the {window_type} {length} tokens of the texts"
    if not analysis.run.labelled:
        return f"The model was trained on some of these texts{location} (by {best_attack.key})."
    evidence = (
        f"AUC {format_estimate(best_attack.auc)}" if best_attack.auc.low > 0.5 else "on its highest-scoring texts"
    )
    attack_name = findings.format_attack_name(best_attack)
    return f"The model leaks{location}: {attack_name} tells members from non-members, {evidence}."
