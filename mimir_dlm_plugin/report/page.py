"""A self-contained HTML page for an audit, extractions or both. It has no script."""

import base64
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mimir_dlm_plugin.core.query import TARGET
from mimir_dlm_plugin.report import charts, tables
from mimir_dlm_plugin.report.audit_coverage import count_distinct_records
from mimir_dlm_plugin.report.extraction import build_extraction_section
from mimir_dlm_plugin.report.overview import build_overview
from mimir_dlm_plugin.report.templates import render_template
from mimir_dlm_plugin.results.exposure import Highlights, get_exposure_scores, select_most_exposed
from mimir_dlm_plugin.results.extraction_schema import TEXT_COLUMN
from mimir_dlm_plugin.results.extraction_summary import ExtractionSummary
from mimir_dlm_plugin.results.findings import format_estimate
from mimir_dlm_plugin.results.summary import Summary
from mimir_dlm_plugin.utils.files import write_text

EXPORT_FORMAT_BY_SUFFIX = {".csv": "CSV", ".md": "Markdown", ".tex": "LaTeX"}
ReportRuns = Sequence[tuple[Path, Summary, Highlights]]


def get_run_names(run_directories: Sequence[Path]) -> list[str]:
    """Return the paths of `run_directories` relative to their common parent."""
    paths = [directory.resolve() for directory in run_directories]
    common_parent = Path(os.path.commonpath([path.parent for path in paths]))
    return [path.relative_to(common_parent).as_posix() for path in paths]


def render_run_page(summary: Summary | ExtractionSummary, name: str = "", highlights: Highlights | None = None) -> str:
    """Return the page of one run, which need not be stored. `name` defaults to the target's name."""
    name = name or summary.run.target["name"]
    if isinstance(summary, ExtractionSummary):
        return _render_page([], [(name, summary)])
    return _render_page([(name, summary, highlights or [])], [])


def write_page(path: Path, runs: ReportRuns, extractions: Sequence[tuple[Path, ExtractionSummary]] = ()) -> None:
    names = iter(get_run_names([entry[0] for entry in runs] + [entry[0] for entry in extractions]))
    named_runs = [(next(names), summary, highlights) for _, summary, highlights in runs]
    write_named_page(path, named_runs, [(next(names), summary) for _, summary in extractions])


def write_named_page(
    path: Path, runs: Sequence[tuple[str, Summary, Highlights]], extractions: Sequence[tuple[str, ExtractionSummary]]
) -> None:
    page = _render_page(runs, extractions)
    has_secrets = any(TEXT_COLUMN in summary.run.spans for _, summary in extractions)
    write_text(path, page, private=has_secrets or any(highlights for _, _, highlights in runs))


def _render_page(
    runs: Sequence[tuple[str, Summary, Highlights]], extractions: Sequence[tuple[str, ExtractionSummary]]
) -> str:
    summaries = {name: summary for name, summary, _ in runs}
    return render_template(
        "page.html",
        runs=[build_run_section(*entry) for entry in runs],
        extractions=[build_extraction_section(*entry) for entry in extractions],
        exports=_encode_exports(summaries) if runs else {},
    )


def _encode_exports(summaries: dict[str, Summary]) -> dict[str, tuple[str, str]]:
    """Return the label and the base64 content of the results table, for each suffix."""
    return {
        suffix: (
            label,
            base64.b64encode(tables.export_table(summaries, suffix).encode(errors="surrogateescape")).decode(),
        )
        for suffix, label in EXPORT_FORMAT_BY_SUFFIX.items()
    }


def _build_loss_rows(summary: Summary) -> tables.Rows:
    rows = [
        ["Target" if key == TARGET else f"Reference {key}", format_estimate(loss)]
        for key, loss in summary.held_out_loss.items()
    ]
    return [["Model", "Held-out loss [95% interval]"], *rows] if rows else []


def build_run_section(name: str, summary: Summary, highlights: Highlights) -> dict[str, Any]:
    run, attacks, primary_attack = summary.run, tables.rank_attacks(summary), summary.primary_attack
    keys, scores = [metrics.key for metrics in attacks], get_exposure_scores(summary)
    nonmembers = summary.split_included_scores(scores)[1]
    overview, (candidate_count, nonmember_count) = build_overview(summary), count_distinct_records(summary)
    exposed_records = [
        {
            "row": run.texts["row"][record_index],
            "id": run.texts["id"][record_index] or "" if "id" in run.texts else None,
            "is_at_risk": run.texts["row"][record_index] in (overview.risk.rows or ()),
            "score": f"{scores[record_index]:.4g}",
            "nonmembers_at_or_above": f"{(nonmembers >= scores[record_index]).sum()} of {len(nonmembers)}",
            "copies": int(summary.duplicates.copy_counts[record_index]),
            "is_outlier": record_index in summary.outliers,
            "sha256": run.texts["sha256"][record_index][:12],
            "tokens": highlights[rank] if highlights else [],
        }
        for rank, record_index in enumerate(select_most_exposed(summary))
    ]
    return {
        "name": name,
        "run": run,
        "verdict": summary.verdict,
        "primary_attack": primary_attack,
        "gates": summary.gates,
        "candidate_count": candidate_count,
        "nonmember_count": nonmember_count,
        "overview": overview,
        "held_out_loss": _build_loss_rows(summary),
        "table": tables.build_attack_rows(summary),
        "footnotes": tables.format_footnotes(summary),
        "controls": tables.build_control_rows(summary),
        "comparisons": tables.build_comparison_rows(summary),
        "legend": [(key, *charts.get_line_style(index)) for index, key in enumerate(keys)],
        "charts": {
            "ROC": charts.plot_roc(attacks, logarithmic=False),
            "ROC on log axes": charts.plot_roc(attacks, logarithmic=True),
            "Strength against cost": charts.plot_auc_against_pass_count(attacks),
        }
        if run.labelled
        else {},
        "histograms": {
            metrics.key: charts.plot_histogram(metrics.member_scores, metrics.nonmember_scores) for metrics in attacks
        },
        "learned_attacks": {
            metrics.key: {
                "curves": charts.plot_feature_curves(metrics.result.curves),
                "importance": charts.plot_importance(metrics.result.importance) if metrics.result.importance else None,
                "knowledge": metrics.result.knowledge,
            }
            for metrics in attacks
            if metrics.result.curves or metrics.result.importance
        },
        "exposed_records": exposed_records,
    }
