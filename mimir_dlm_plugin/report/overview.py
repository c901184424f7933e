"""The first screen of a run's page, which summary.json repeats in part."""

from dataclasses import dataclass

from mimir_dlm_plugin.report import advice, audit_coverage, plain_language
from mimir_dlm_plugin.report.advice import Advice
from mimir_dlm_plugin.report.audit_coverage import CoverageLists
from mimir_dlm_plugin.report.plain_language import Statement
from mimir_dlm_plugin.results.extraction_summary import ExtractionSummary
from mimir_dlm_plugin.results.risk import RecordsAtRisk, find_extracted_records, find_records_at_risk
from mimir_dlm_plugin.results.summary import Summary
from mimir_dlm_plugin.results.verdict import INCONCLUSIVE, LEAK


@dataclass(frozen=True)
class Overview:
    finding: Statement
    style: str
    """The verdict kind whose colour the finding has. A failed gate or a leaking canary is never shown in green."""
    risk: RecordsAtRisk
    risk_statement: Statement
    coverage: CoverageLists
    advice: list[Advice]


def build_overview(summary: Summary | ExtractionSummary) -> Overview:
    has_warning = plain_language.has_canary_leak(summary.canaries) or not all(gate.passed for gate in summary.gates)
    if isinstance(summary, ExtractionSummary):
        has_warning |= summary.decoy_test.is_significant
    style = INCONCLUSIVE if has_warning and summary.verdict.kind != LEAK else summary.verdict.kind
    if isinstance(summary, ExtractionSummary):
        risk = find_extracted_records(summary)
        return Overview(
            finding=plain_language.describe_extraction_finding(summary),
            style=style,
            risk=risk,
            risk_statement=plain_language.describe_extraction_risk(risk),
            coverage=audit_coverage.describe_extraction_coverage(summary),
            advice=advice.list_extraction_advice(summary, risk),
        )
    risk = find_records_at_risk(summary)
    return Overview(
        finding=plain_language.describe_finding(summary),
        style=style,
        risk=risk,
        risk_statement=plain_language.describe_risk(summary, risk),
        coverage=audit_coverage.describe_coverage(summary),
        advice=advice.list_advice(summary, risk),
    )
