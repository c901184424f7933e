"""The figures of the `plot` methods. They are not registered with pyplot, so none has to be closed."""

import functools
import math
from collections.abc import Mapping

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from mimir_dlm_plugin.core.errors import AuditError, format_choices
from mimir_dlm_plugin.report import charts, comparison_charts
from mimir_dlm_plugin.report.comparison import Comparison, select_metric
from mimir_dlm_plugin.results.extraction_summary import ExtractionSummary
from mimir_dlm_plugin.results.metric_selection import Metric
from mimir_dlm_plugin.results.summary import Summary
from mimir_dlm_plugin.results.sweep_analysis import SweepSummary

_AUDIT_KINDS = ("roc", "log_roc", "scores", "attacks")
_MAX_PANEL_COLUMNS = 3


@matplotlib.rc_context(charts.STYLE)
def plot_audit(summary: Summary, kind: str | None, metric: str | None) -> Figure:
    kind = kind or ("roc" if summary.run.labelled else "scores")
    _validate_kind(kind, _AUDIT_KINDS)
    if kind == "attacks":
        return _enable_display(comparison_charts.plot_attacks(_create_comparison({"run": summary}, metric)))
    if metric is not None:
        raise AuditError(f"`metric` applies only to kind='attacks', not to kind={kind!r}.")
    if kind == "scores":
        return _enable_display(_plot_scores(summary))
    if not summary.run.labelled:
        raise AuditError("A ROC curve needs known members, which a run of `score` lacks. Pass kind='scores'.")
    figure = Figure((6.2, 3.8), layout="constrained")
    charts.draw_roc(figure.subplots(), list(summary.attacks.values()), logarithmic=kind == "log_roc")
    figure.legend(loc="outside right upper", title="Attack (AUC)", frameon=False)
    return _enable_display(figure)


def plot_sweep(sweep: SweepSummary, kind: str | None, metric: str | None) -> Figure:
    comparison = _create_comparison({point.name: point.summary for point in sweep.points}, metric)
    if kind is not None:
        _validate_kind(kind, (*comparison_charts.TREND_AXES, "attacks", "roc"))
    trends = {}
    if kind not in ("attacks", "roc"):
        trends = comparison_charts.plot_trends(comparison, sweep.selected.run_names if sweep.selected else ())
    kind = kind or next(iter(trends), "attacks")
    plot_functions = {"attacks": comparison_charts.plot_attacks, "roc": comparison_charts.plot_roc_curves}
    figure = plot_functions[kind](comparison) if kind in plot_functions else trends.get(kind)
    if figure is None:
        raise AuditError(f"These runs do not have the data for kind={kind!r}, or are too many. Pass kind='attacks'.")
    return _enable_display(figure)


@matplotlib.rc_context(charts.STYLE)
def plot_extraction(summary: ExtractionSummary) -> Figure:
    recoveries = summary.recovery.values()
    counts_by_label = {
        "Target, on members": [(recovery.target, recovery.values) for recovery in recoveries],
        "Reference, on members": [(recovery.reference, recovery.values) for recovery in recoveries],
        "Target, on non-members": [(recovery.nonmember_target, recovery.nonmember_values) for recovery in recoveries],
    }
    figure = Figure((6.2, 1 + 0.7 * len(recoveries)), layout="constrained")
    axes, colours = figure.subplots(), (charts.MEMBER_COLOUR, "#999999", charts.NONMEMBER_COLOUR)
    for index, (label, counts) in enumerate(counts_by_label.items()):
        if any(total for _, total in counts):
            fractions = [count / max(total, 1) for count, total in counts]
            bars = axes.barh(
                np.arange(len(counts)) + 0.27 * (index - 1), fractions, 0.27, color=colours[index], label=label
            )
            axes.bar_label(bars, [f"{count} of {total}" for count, total in counts], padding=3)
    axes.set_yticks(range(len(recoveries)), list(summary.recovery))
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="Distinct spans recovered exactly", xlim=(0, 1.15))
    if recoveries:
        figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return _enable_display(figure)


def _plot_scores(summary: Summary) -> Figure:
    column_count = min(len(summary.attacks), _MAX_PANEL_COLUMNS)
    row_count = math.ceil(len(summary.attacks) / column_count)
    figure = Figure((max(2.6 * column_count, 3.6), 0.5 + 1.7 * row_count), layout="constrained")
    for number, (key, metrics) in enumerate(summary.attacks.items(), 1):
        axes = figure.add_subplot(row_count, column_count, number, title=key, xlabel="Score")
        charts.draw_histogram(axes, metrics.member_scores, metrics.nonmember_scores)
    labels = ["Non-members", "Members" if summary.run.labelled else "Texts in question"]
    figure.legend(figure.axes[0].patches, labels, loc="outside upper center", ncols=2, frameon=False)
    return figure


def _create_comparison(summaries: Mapping[str, Summary], metric: str | None) -> Comparison:
    comparison = Comparison(summaries, select_metric(summaries.values(), Metric.parse(metric) if metric else None))
    comparison.validate_metric()
    return comparison


def _validate_kind(kind: str, kinds: tuple[str, ...]) -> None:
    if kind not in kinds:
        raise AuditError(f"There is no plot kind {kind!r}. {format_choices(kind, kinds)}")


def _render_svg(figure: Figure) -> str:
    return charts.render_figure(figure, "svg").decode()


def _enable_display(figure: Figure) -> Figure:
    """IPython has no formatter for a `Figure` until pyplot has selected a backend."""
    vars(figure)["_repr_svg_"] = functools.partial(_render_svg, figure)
    return figure
