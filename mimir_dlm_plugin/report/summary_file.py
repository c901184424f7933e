"""summary.json: the verdict, gates and metrics of a run, for programs such as a CI job."""

from dataclasses import asdict
from typing import Any

from mimir_dlm_plugin.report.overview import build_overview
from mimir_dlm_plugin.results.canaries import serialize_canaries
from mimir_dlm_plugin.results.extraction_summary import ExtractionSummary
from mimir_dlm_plugin.results.risk import RecordsAtRisk
from mimir_dlm_plugin.results.statistics import Calibration, Metrics
from mimir_dlm_plugin.results.summary import Summary

GENERATOR = "mimir-dlm"


def serialize_summary(summary: Summary, filenames: list[str]) -> dict[str, Any]:
    run, duplicates = summary.run, summary.duplicates
    separating_keys = {control.key for control in summary.separating_controls}
    significant_keys = {attack.key for attack in summary.significant_attacks}
    is_repeated = duplicates.is_first_copy & (duplicates.copy_counts > 1)
    return {
        "generator": GENERATOR,
        **serialize_decisions(summary),
        "attacks": {
            key: _serialize_metrics(metrics) | {"significant": key in significant_keys}
            for key, metrics in summary.attacks.items()
        },
        "controls": {
            key: {"auc": metrics.auc._asdict(), "separates": key in separating_keys}
            for key, metrics in summary.controls.items()
        },
        "decision": summary.decision and _serialize_decision(summary.decision),
        "identity": run.get_identity()._asdict(),
        "held_out_loss": {key: loss._asdict() for key, loss in summary.held_out_loss.items()},
        "epsilon": summary.epsilon,
        "canaries": serialize_canaries(summary.canaries),
        "outlier_rows": [run.texts["row"][index] for index in summary.outliers],
        "duplicates": {
            "repeated_records": int(is_repeated.sum()),
            "repeated_rows": int(duplicates.copy_counts[is_repeated].sum()),
            "records_in_both_sets": int(
                (duplicates.is_first_copy & duplicates.is_in_both_sets & run.candidate_mask).sum()
            ),
        },
        "unaudited_fields": run.data.get("coverage", {}).get("unaudited_fields", []),
        "fingerprints": {"target": run.target["fingerprint"], "texts": run.data["fingerprint"]},
        "files": filenames,
    }


def serialize_decisions(summary: Summary | ExtractionSummary) -> dict[str, Any]:
    verdict, overview = summary.verdict, build_overview(summary)
    return {
        "date": summary.run.date,
        "verdict": {"kind": verdict.kind, "headline": verdict.headline, "details": verdict.details},
        "gates": [asdict(gate) for gate in summary.gates],
        "at_risk": _serialize_risk(overview.risk),
        "advice": [advice._asdict() for advice in overview.advice],
    }


def _serialize_risk(risk: RecordsAtRisk) -> dict[str, Any]:
    """Omit the IDs, because CI jobs often publish this file."""
    threshold = risk.threshold_count
    return {
        "records": risk.count,
        "audited_records": risk.audited_count,
        "ids": risk.id_count,
        "audited_ids": risk.audited_id_count,
        "rows": risk.rows,
        "threshold": threshold and vars(threshold) | {"fraction": threshold.fraction._asdict()},
    }


def _serialize_metrics(metrics: Metrics) -> dict[str, Any]:
    return {
        "scope": metrics.result.scope,
        "window": metrics.result.window,
        "knowledge": metrics.result.knowledge,
        "access": metrics.result.access,
        "passes_per_text": metrics.result.passes_per_text,
        "texts": metrics.members,
        "nonmembers": metrics.nonmembers,
        "auc": metrics.auc._asdict(),
        "tpr": {str(fpr): tpr._asdict() | {"supported": metrics.supports_fpr(fpr)} for fpr, tpr in metrics.tpr.items()},
        "p_value": metrics.p_leak,
    }


def _serialize_decision(decision: Calibration) -> dict[str, Any]:
    return {"flagged": decision.flagged_count, "p_set": decision.p_set, "share": decision.share._asdict()}
