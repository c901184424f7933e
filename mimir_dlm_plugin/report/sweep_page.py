"""The page for several runs: the selected checkpoint, the trends, one table of the runs, and their details."""

import base64
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from mimir_dlm_plugin.core.query import TARGET
from mimir_dlm_plugin.report import charts, paper_table, tables
from mimir_dlm_plugin.report.comparison import Comparison
from mimir_dlm_plugin.report.extraction import build_extraction_section
from mimir_dlm_plugin.report.overview import build_overview
from mimir_dlm_plugin.report.page import build_run_section
from mimir_dlm_plugin.report.plain_language import has_canary_leak
from mimir_dlm_plugin.report.templates import render_template
from mimir_dlm_plugin.results.exposure import Highlights
from mimir_dlm_plugin.results.extraction_summary import NOTHING_EXTRACTED, ExtractionSummary
from mimir_dlm_plugin.results.findings import format_estimate
from mimir_dlm_plugin.results.selection import Candidate
from mimir_dlm_plugin.results.summary import Summary
from mimir_dlm_plugin.results.sweep_analysis import PairedChange, SweepSummary
from mimir_dlm_plugin.results.verdict import LEAK, NO_LEAK_FOUND

MAX_EMBEDDED_RUN_COUNT = 4
"""A page with more runs omits their charts, which would make it slow to write and to open, and links to them."""
_CHART_TITLES = {
    "leakage_against_loss": "Leakage against held-out loss",
    "leakage_against_step": "Leakage against the step",
    "loss_against_step": "Held-out loss against the step",
}


def render_sweep_page(
    comparison: Comparison,
    sweep: SweepSummary,
    *,
    svg_by_name: Mapping[str, bytes],
    exports: Mapping[str, str],
    links: Mapping[str, str],
    highlights: Mapping[str, Highlights],
    extractions: Mapping[str, ExtractionSummary],
) -> str:
    """`exports` has the tables' content by filename. `links`, `highlights` and `extractions` are by run name."""
    runs, candidates = comparison.runs, sweep.selection.candidates
    run_names = [name for candidate in candidates for name in _sort_runs(candidate, runs)]
    identities = [summary.run.get_identity() for summary in runs.values()]
    counts = {
        "run": len(runs),
        "checkpoint": len(candidates),
        "source": len(comparison.sources),
        "seed": len({identity.seed for identity in identities}),
    }
    is_embedded = len(runs) <= MAX_EMBEDDED_RUN_COUNT
    sections: dict[str, dict[str, Any]] = {
        name: build_run_section(name, runs[name], highlights.get(name, [])) | {"is_embedded": True}
        if is_embedded or name in highlights
        else _build_brief_section(name, runs[name])
        for name in run_names
    }
    extraction_sections = [build_extraction_section(name, summary) for name, summary in extractions.items()]
    selected_sections = [sections[name] for name in sweep.selected.run_names] if sweep.selected else []
    styles = {section["overview"].style for section in selected_sections + extraction_sections}
    dates = sorted({summary.run.date for summary in runs.values() if summary.run.date})
    return render_template(
        "sweep.html",
        metric=comparison.metric,
        counts=counts,
        has_steps=any(identity.step is not None for identity in identities),
        first_identity=identities[0],
        verdict_counts=Counter(runs[name].verdict.kind for name in run_names),
        selection=sweep.selection,
        dates=dates[:1] + dates[1:][-1:],
        is_cleared=bool(selected_sections) and styles <= {NO_LEAK_FOUND, NOTHING_EXTRACTED},
        has_accepted_leak=any(section["verdict"].kind == LEAK for section in selected_sections),
        has_canary_leak=any(has_canary_leak(runs[section["name"]].canaries) for section in selected_sections),
        texts_differ=tables.describe_text_sets(runs) is not None,
        warnings=list(comparison.find_differences()),
        charts={
            title: charts.encode_data_uri(svg_by_name[name])
            for name, title in _CHART_TITLES.items()
            if name in svg_by_name
        },
        has_run_column=is_embedded or len(set(identities)) < len(runs),
        checkpoints=[
            (candidate, [_build_run_row(comparison, name) for name in _sort_runs(candidate, runs)])
            for candidate in candidates
        ],
        run_numbers={name: number for number, name in enumerate(run_names, 1)},
        tests=_build_test_rows(sweep),
        paper_table=paper_table.build_paper_table(comparison),
        exports={
            filename: base64.b64encode(content.encode(errors="surrogateescape")).decode()
            for filename, content in exports.items()
        },
        sections=sections,
        links=links,
        extractions=extraction_sections,
    )


def _sort_runs(candidate: Candidate, runs: Mapping[str, Summary]) -> Sequence[str]:
    return sorted(candidate.run_names, key=lambda name: runs[name].run.get_identity()[2:])


def _build_run_row(comparison: Comparison, name: str) -> dict[str, Any]:
    summary, metric = comparison.runs[name], comparison.metric
    attack_key = leakage = "-"
    if strongest := comparison.get_strongest_attack(name):
        attack, estimate = strongest
        attack_key = attack.key
        leakage = metric.format_value(estimate.value) if estimate.low == estimate.high else format_estimate(estimate)
        leakage += "" if metric.is_supported(attack) else "*"
    loss = summary.held_out_loss.get(TARGET)
    return {
        "name": name,
        "identity": summary.run.get_identity(),
        "verdict": summary.verdict.kind,
        "attack": attack_key,
        "leakage": leakage,
        "loss": f"{loss.value:.4f}" if loss else "-",
    }


def _format_change(change: PairedChange | None, format_spec: str) -> dict[str, Any]:
    if change is None:
        return {"difference": "not comparable", "p_value": "-", "direction": 0}
    return {
        "difference": format_estimate(change.difference, format_spec),
        "p_value": f"{change.p_value:.2g}" if change.p_value >= 1e-4 else "< 0.0001",
        "direction": (1 if change.difference.value > 0 else -1) if change.is_significant else 0,
    }


def _build_test_rows(sweep: SweepSummary) -> list[dict[str, Any]]:
    return [
        {
            "series": series,
            "steps": " to ".join(
                "final" if point.identity.step is None else str(point.identity.step)
                for point in (test.earlier, test.later)
            ),
            "auc": _format_change(test.auc_change, "+.3f"),
            "loss": _format_change(test.loss_change, "+.4f"),
        }
        for series in sweep.series
        for test in series.neighbour_tests
    ]


def _build_brief_section(name: str, summary: Summary) -> dict[str, Any]:
    return {
        "name": name,
        "is_embedded": False,
        "run": summary.run,
        "overview": build_overview(summary),
        "verdict": summary.verdict,
        "gates": summary.gates,
        "table": tables.build_attack_rows(summary),
        "footnotes": tables.format_footnotes(summary),
    }
