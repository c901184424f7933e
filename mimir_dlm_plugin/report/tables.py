"""Formats a run's tables for the terminal, the HTML page, CSV, Markdown and LaTeX."""

import csv
import io
import math
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

from mimir_dlm_plugin.core.capabilities import WEIGHTS_ACCESS
from mimir_dlm_plugin.core.query import TARGET
from mimir_dlm_plugin.metrics.roc import Estimate, count_required_nonmembers
from mimir_dlm_plugin.report.markup import escape_latex, escape_markdown, format_latex_row
from mimir_dlm_plugin.report.ties import format_tie_notes
from mimir_dlm_plugin.results.findings import format_estimate
from mimir_dlm_plugin.results.metric_selection import Metric
from mimir_dlm_plugin.results.schema import TARGET_LABELS
from mimir_dlm_plugin.results.statistics import FPRS, Calibration, Metrics
from mimir_dlm_plugin.results.summary import Summary
from mimir_dlm_plugin.results.verdict import Verdict
from mimir_dlm_plugin.tokenization.scopes import ATTENTION_SCOPES, CAUSAL, RESPONSE, is_causal_scope

Rows = list[list[str]]
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
GENERATOR_COMMENT = "Written by mimir-dlm report."
_EXPORT_PREFIX_PATTERN = re.compile(
    r"\s*(<!DOCTYPE html>.*<title>Membership audit: |run,attack,knows,|\| Run +\| Attack "
    r"|\\begin\{tabular\}\S*\s+\\toprule\s+Run +& Attack "
    rf"|(%|<!--) {re.escape(GENERATOR_COMMENT)})",
    re.DOTALL,
)


def to_csv(rows: Iterable[Sequence[Any]]) -> str:
    """Format `rows` as CSV. Prefix an apostrophe to a cell that a spreadsheet would evaluate; write NaN as empty."""

    def escape_cell(cell: Any) -> Any:
        if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_PREFIXES):
            return f"'{cell}"
        return None if isinstance(cell, float) and math.isnan(cell) else cell

    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(escape_cell, row) for row in rows)
    return buffer.getvalue()


def format_pass_counts(passes_per_text: Mapping[str, float] | None) -> str:
    """Format the target's pass count, followed by that of each other model."""
    if passes_per_text is None:
        return "not counted"
    counts = [passes_per_text.get("target", 0), *(count for role, count in passes_per_text.items() if role != "target")]
    return " + ".join(f"{round(count, 1):g}" for count in counts)


def rank_attacks(summary: Summary) -> list[Metrics]:
    """Sort by descending AUC, with the attacks that were trained on the target's labels last."""
    if not summary.run.labelled:
        return list(summary.attacks.values())
    return sorted(
        summary.attacks.values(), key=lambda metrics: (metrics.result.knowledge == TARGET_LABELS, -metrics.auc.value)
    )


def _format_percent(fpr: float) -> str:
    return f"{fpr * 100:g}%"


def build_attack_rows(summary: Summary, *, tpr_intervals: bool = True) -> Rows:
    """Return a header and one row per attack. `tpr_intervals` affects only the TPRs; an AUC always has its interval."""
    if summary.run.labelled:
        rows = [["Attack", "AUC [95% interval]", *(f"TPR at {_format_percent(fpr)} FPR" for fpr in FPRS)]]
    else:
        rows = [["Attack", "Flagged", "Whole set, p", "Share trained on"]]
    rows[0] += ["Passes per text", "Access", "Knows"]
    for metrics in rank_attacks(summary):
        if summary.run.labelled:
            tprs = {
                fpr: format_estimate(tpr, ".2f") if tpr_intervals else f"{tpr.value:.3f}"
                for fpr, tpr in metrics.tpr.items()
            }
            cells = [
                format_estimate(metrics.auc),
                *(text + ("" if metrics.supports_fpr(fpr) else "*") for fpr, text in tprs.items()),
            ]
        else:
            cells = _format_calibration(summary.calibration[metrics.key])
        result = metrics.result
        rows.append([metrics.key, *cells, format_pass_counts(result.passes_per_text), result.access, result.knowledge])
    if summary.decision is not None:
        rows.append(["All together (decides)", *_format_calibration(summary.decision), "", "", ""])
    return rows


def _format_calibration(calibration: Calibration) -> list[str]:
    return [str(calibration.flagged_count), f"{calibration.p_set:.2g}", format_estimate(calibration.share, ".0%")]


def build_control_rows(summary: Summary) -> Rows:
    separating_keys = {control.key for control in summary.separating_controls}
    rows = [
        [key, format_estimate(metrics.auc), "yes" if key in separating_keys else "no"]
        for key, metrics in summary.controls.items()
    ]
    return [["Control", "AUC [95% interval]", "Separates the sets"], *rows] if rows else []


def build_comparison_rows(summary: Summary) -> Rows:
    """Return the paired comparisons of the primary attack with each other attack."""
    if not summary.run.labelled:
        return []
    primary_key, rows = summary.primary_attack.key, []
    for metrics in rank_attacks(summary):
        if metrics.key != primary_key:
            auc_difference, p_value = summary.compare(primary_key, metrics.key)
            cells = [format_estimate(auc_difference), f"{p_value:.2g}"]
            rows.append([metrics.key, *cells, metrics.result.access, metrics.result.knowledge])
    knowledge_header = f"Knows ({primary_key}: {summary.primary_attack.result.knowledge})"
    access_header = f"Access ({primary_key}: {summary.primary_attack.result.access})"
    header = ["Attack", f"AUC below {primary_key}'s [95% interval]", "Paired p", access_header, knowledge_header]
    return [header, *rows] if rows else []


def format_footnotes(summary: Summary) -> list[str]:
    notes = ["Passes are the target's + the reference's, as if the attack ran alone."]
    if any(metrics.result.access == WEIGHTS_ACCESS for metrics in summary.attacks.values()):
        notes.append("Access is what an attack reads of the target. A backward pass counts as two passes.")
    min_nonmember_count = min(metrics.nonmembers for metrics in summary.attacks.values())
    unsupported_rates = [
        f"{_format_percent(fpr)} needs {count_required_nonmembers(fpr):,}"
        for fpr in FPRS
        if min_nonmember_count < count_required_nonmembers(fpr)
    ]
    if unsupported_rates and summary.run.labelled:
        notes.insert(
            0, f"* Too few non-members ({min_nonmember_count:,}) to support this rate: {', '.join(unsupported_rates)}."
        )
    if summary.run.labelled:
        notes += format_tie_notes(rank_attacks(summary))
    if any(metrics.result.knowledge == TARGET_LABELS for metrics in summary.attacks.values()):
        notes.append("An attack that knows the target's labels is a stronger attacker than the others.")
    scopes = {metrics.result.scope for metrics in summary.attacks.values()}
    if scopes - {RESPONSE, CAUSAL, *ATTENTION_SCOPES}:
        notes.append("@prompt rows score prompts and user turns; -template and -plain mark the other rendering.")
    if any(map(is_causal_scope, scopes)):
        notes.append("Rows marked causal score the model's left-to-right predictions; the others score its denoising.")
    if any(scope.endswith(ATTENTION_SCOPES) for scope in scopes):
        notes.append("Rows marked blocks or bidirectional use the other attention pattern that training may have used.")
    if summary.significant_windows:
        notes.append(
            "@firstN and @lastN rows score N tokens of each text. Each is the best of a search, which inflates its AUC."
        )
    return notes


def format_plain_table(rows: Rows, table_format: str = "simple") -> str:
    return tabulate(rows[1:], rows[0], tablefmt=table_format, disable_numparse=True)


def format_summary(summary: Summary) -> str:
    """Return the text that is printed at the end of a run."""
    controls = build_control_rows(summary)
    attack_table = format_plain_table(build_attack_rows(summary, tpr_intervals=False))
    parts = ["\n".join([attack_table, *format_footnotes(summary)])]
    if controls:
        parts.append(format_plain_table(controls))
    return "\n\n".join([*parts, format_verdict(summary.verdict)])


def format_verdict(verdict: Verdict) -> str:
    lines = [
        textwrap.fill(verdict.headline, 110),
        *(textwrap.fill(f"- {line}", 110, subsequent_indent="  ") for line in verdict.details),
    ]
    return "\n".join(lines)


def get_text_set_numbers(runs: Mapping[str, Summary]) -> dict[str, int]:
    """Number the runs' distinct sets of texts from 1."""
    fingerprints = list(dict.fromkeys(summary.run.data["fingerprint"] for summary in runs.values()))
    return {name: fingerprints.index(summary.run.data["fingerprint"]) + 1 for name, summary in runs.items()}


def describe_text_sets(runs: Mapping[str, Summary]) -> str | None:
    """Return a warning if the runs did not all score the same texts."""
    numbers = get_text_set_numbers(runs)
    if max(numbers.values(), default=1) == 1:
        return None
    sets = ", ".join(f"{name}: set {number}" for name, number in numbers.items())
    return f"These runs did not all score the same texts ({sets}), so a gap in AUC may come from the data."


def export_table(runs: Mapping[str, Summary], suffix: str) -> str:
    """Format `runs` as one table. `suffix` is ".csv", ".md" or ".tex"."""
    if suffix == ".csv":
        return to_csv(build_tidy_rows(runs))
    tables: dict[tuple[str, ...], Rows] = {}
    for name, summary in runs.items():
        header, *rows = build_attack_rows(summary)
        tables.setdefault(tuple(header), [["Run", *header]]).extend([name, *row] for row in rows)
    notes = list(dict.fromkeys(note for summary in runs.values() for note in format_footnotes(summary)))
    warnings = [warning] if (warning := describe_text_sets(runs)) else []
    if suffix == ".tex":
        blocks = [_format_latex_table(rows) for rows in tables.values()]
        return "\n".join(
            [*blocks, *(f"\n{escape_latex(text)}" for text in warnings), *(f"% {note}" for note in notes), ""]
        )
    blocks = [
        format_plain_table([list(map(escape_markdown, row)) for row in rows], "github") for rows in tables.values()
    ]
    return "\n\n".join([*blocks, *map(escape_markdown, [*warnings, *notes])]) + "\n"


def _format_latex_table(rows: Rows) -> str:
    lines = [format_latex_row(list(map(escape_latex, row))) for row in rows]
    begin_line = rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}"
    return "\n".join([begin_line, r"\toprule", lines[0], r"\midrule", *lines[1:], r"\bottomrule", r"\end{tabular}"])


def is_exported_file(path: Path) -> bool:
    """Return whether `path` starts like an exported page or table, and so is safe to overwrite."""
    with path.open(encoding="utf-8", errors="replace") as file:
        return _EXPORT_PREFIX_PATTERN.match(file.read(1000)) is not None


def _flatten_estimates(estimates: Mapping[str, Estimate | None]) -> dict[str, float | None]:
    return {
        f"{name}{suffix}": estimate[index] if estimate else None
        for name, estimate in estimates.items()
        for index, suffix in enumerate(("", "_low", "_high"))
    }


def build_tidy_rows(runs: Mapping[str, Summary], extra_metric: Metric | None = None) -> list[list[Any]]:
    """Return a header, and one row of unformatted values for each run and attack."""
    records, text_set_numbers = [], get_text_set_numbers(runs)
    for name, summary in runs.items():
        for metrics in rank_attacks(summary):
            passes_per_text = metrics.result.passes_per_text
            record: dict[str, Any] = {"run": name, "attack": metrics.key, "knows": metrics.result.knowledge}
            record |= {
                f"{role}_passes": None if passes_per_text is None else passes_per_text.get(role, 0)
                for role in ("target", "reference")
            }
            record |= {"texts": metrics.members, "nonmembers": metrics.nonmembers}
            if summary.run.labelled:
                estimates = {"auc": metrics.auc} | {f"tpr_at_{fpr}": tpr for fpr, tpr in metrics.tpr.items()}
                record |= {f"tpr_at_{fpr}_supported": metrics.supports_fpr(fpr) for fpr in FPRS}
            else:
                calibration = summary.calibration[metrics.key]
                estimates = {"share": calibration.share}
                record |= {"flagged": calibration.flagged_count, "p_set": calibration.p_set}
            record |= _flatten_estimates(estimates)
            record |= {"access": metrics.result.access, "text_set": text_set_numbers[name]}
            record |= summary.run.get_identity()._asdict()
            record |= {"window": metrics.result.window, "verdict": summary.verdict.kind}
            losses = summary.held_out_loss
            record |= _flatten_estimates({"held_out_loss": losses.get(TARGET)})
            record["reference_held_out_loss"] = next((losses[key].value for key in losses if key != TARGET), None)
            if extra_metric and (estimate := extra_metric.compute_estimate(summary, metrics)):
                if extra_metric.fpr is None:
                    record.setdefault(extra_metric.name, estimate.value)
                else:
                    record |= _flatten_estimates({extra_metric.name: estimate})
                    record[f"{extra_metric.name}_supported"] = extra_metric.is_supported(metrics)
            records.append(record)
    columns = list(dict.fromkeys(column for record in records for column in record))
    return [columns, *([record.get(column) for column in columns] for record in records)]
