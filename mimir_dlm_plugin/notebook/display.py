"""The HTML that a notebook shows for a result. It has no audited text, and no style that could affect the notebook."""

from collections.abc import Sequence

from markupsafe import Markup
from tabulate import tabulate

from mimir_dlm_plugin.report import tables
from mimir_dlm_plugin.report.extraction import build_recovery_rows
from mimir_dlm_plugin.results.extraction_summary import ExtractionSummary
from mimir_dlm_plugin.results.findings import format_estimate
from mimir_dlm_plugin.results.gates import GateResult
from mimir_dlm_plugin.results.summary import Summary
from mimir_dlm_plugin.results.sweep_analysis import SweepSummary

_MAX_LISTED_RUNS = 50


def render_audit(summary: Summary) -> str:
    verdict = summary.verdict
    notes = [*_format_gates(summary.gates), *verdict.details, *tables.format_footnotes(summary)]
    return _render(verdict.headline, [tables.build_attack_rows(summary), tables.build_control_rows(summary)], notes)


def render_extraction(summary: ExtractionSummary) -> str:
    verdict = summary.verdict
    return _render(verdict.headline, [build_recovery_rows(summary)], [*_format_gates(summary.gates), *verdict.details])


def render_sweep(sweep: SweepSummary) -> str:
    rows = [["Model", "Step", "Source", "Seed", "Held-out loss", "Highest AUC", "Verdict"]]
    for point in sweep.points[:_MAX_LISTED_RUNS]:
        identity = ["" if value is None else str(value) for value in point.identity]
        loss = format_estimate(point.held_out_loss) if point.held_out_loss else ""
        rows.append([*identity, loss, format_estimate(point.auc), point.summary.verdict.kind])
    notes = list(sweep.selection.details)
    if len(sweep.points) > _MAX_LISTED_RUNS:
        notes.insert(0, f"The table has {_MAX_LISTED_RUNS} of {len(sweep.points)} runs; to_frame() returns all.")
    return _render(sweep.selection.headline, [rows], notes)


def _format_gates(gates: Sequence[GateResult]) -> list[str]:
    return [
        f"Gate {gate.metric}={gate.limit:g}: {'passed.' if gate.passed else f'failed. {gate.reason}'}" for gate in gates
    ]


def _render(headline: str, row_lists: Sequence[tables.Rows], notes: Sequence[str]) -> str:
    # tabulate's "html" format escapes every cell.
    table_markup = [
        Markup(tabulate(rows[1:], rows[0], tablefmt="html", disable_numparse=True)) for rows in row_lists if rows[1:]
    ]
    items = Markup("").join(Markup("<li>{}</li>").format(note) for note in notes)
    template = Markup("<div><p><strong>{}</strong></p>{}<ul>{}</ul></div>")
    return str(template.format(headline, Markup("").join(table_markup), items))
