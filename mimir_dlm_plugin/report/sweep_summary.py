"""The result of a sweep, as printed text and as the content of its summary.json."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from mimir_dlm_plugin.report.summary_file import GENERATOR
from mimir_dlm_plugin.report.tables import Rows, format_plain_table, format_verdict
from mimir_dlm_plugin.results.findings import format_estimate
from mimir_dlm_plugin.results.sweep_analysis import PairedChange, SweepPoint, SweepSummary
from mimir_dlm_plugin.results.verdict import DATA_DIFFER, INCONCLUSIVE, LEAK, NO_LEAK_FOUND, Verdict

_VERDICTS_BY_SEVERITY = (LEAK, DATA_DIFFER, INCONCLUSIVE, NO_LEAK_FOUND)


def format_sweep(sweep: SweepSummary) -> str:
    parts = [format_plain_table(_build_run_rows(sweep)) + "\nEach AUC is the highest of the run's attacks."]
    if len(test_rows := _build_test_rows(sweep)) > 1:
        parts.append(
            format_plain_table(test_rows)
            + "\nChanges are paired on the same texts. Each p is multiplied by the number of pairs in its series."
        )
    return "\n\n".join([*parts, format_verdict(_combine_verdicts(sweep))])


def serialize_sweep(sweep: SweepSummary) -> dict[str, Any]:
    verdict, selection = _combine_verdicts(sweep), sweep.selection
    return {
        "generator": GENERATOR,
        "verdict": {"kind": verdict.kind, "headline": verdict.headline, "details": verdict.details},
        "gates": [asdict(gate) | {"run": point.name} for point in sweep.points for gate in point.summary.gates],
        "runs": {point.name: _serialize_point(point) for point in sweep.points},
        "neighbour_tests": [
            {
                "earlier": test.earlier.name,
                "later": test.later.name,
                "attack": series.attack,
                "auc_change": _serialize_change(test.auc_change),
                "loss_change": _serialize_change(test.loss_change),
            }
            for series in sweep.series
            for test in series.neighbour_tests
        ],
        "selection": asdict(selection),
    }


def _combine_verdicts(sweep: SweepSummary) -> Verdict:
    """The kind is the most severe of any run, so it is "no leak found" only if that is true of every run."""
    counts = Counter(point.summary.verdict.kind for point in sweep.points)
    kinds, selection = [kind for kind in _VERDICTS_BY_SEVERITY if counts[kind]], sweep.selection
    tally = ", ".join(f"{kind} ({counts[kind]})" for kind in kinds)
    details = list(selection.details)
    if selection.selected and selection.selected.location:
        details.insert(0, f"Its weights are in {selection.selected.location}.")
    return Verdict(kinds[0], f"Verdicts: {tally}. {selection.headline}", details)


def _format_step(point: SweepPoint) -> str:
    return "final" if point.identity.step is None else str(point.identity.step)


def _build_run_rows(sweep: SweepSummary) -> Rows:
    rows = [["Model", "Step", "Source", "Seed", "Held-out loss", "AUC [95% interval]", "Attack", "Verdict", "Gates"]]
    for point in sweep.points:
        identity, summary, loss = point.identity, point.summary, point.held_out_loss
        rows.append(
            [
                *(identity.model, _format_step(point), identity.source, str(identity.seed)),
                f"{loss.value:.4f}" if loss else "",
                *(format_estimate(point.auc), summary.primary_attack.key, summary.verdict.kind),
                "passed" if all(gate.passed for gate in summary.gates) else "failed",
            ]
        )
    return rows if any(point.summary.gates for point in sweep.points) else [row[:-1] for row in rows]


def _build_test_rows(sweep: SweepSummary) -> Rows:
    rows = [["Model", "Steps", "Source", "Seed", "Change in loss", "p", "Change in AUC", "p", "Attack"]]
    for series in sweep.series:
        for test in series.neighbour_tests:
            steps = f"{_format_step(test.earlier)} to {_format_step(test.later)}"
            changes = *_format_change(test.loss_change), *_format_change(test.auc_change)
            rows.append([series.model, steps, series.source, str(series.seed), *changes, series.attack or ""])
    return rows


def _format_change(change: PairedChange | None) -> tuple[str, str]:
    return (format_estimate(change.difference, "+.3f"), f"{change.p_value:.2g}") if change else ("not comparable", "")


def _serialize_change(change: PairedChange | None) -> dict[str, float] | None:
    return change.difference._asdict() | {"p_value": change.p_value} if change else None


def _serialize_point(point: SweepPoint) -> dict[str, Any]:
    summary = point.summary
    return point.identity._asdict() | {
        "verdict": summary.verdict.kind,
        "held_out_loss": {key: loss._asdict() for key, loss in summary.held_out_loss.items()},
        "attacks": {key: {"auc": metrics.auc._asdict()} for key, metrics in summary.attacks.items()},
    }
