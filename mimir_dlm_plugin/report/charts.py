"""The style and encoding of every chart, and the charts of one run: MIMIR's two PNG files and those of the page."""

import base64
import io
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator
lazy from sklearn.metrics import roc_curve

from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.results.statistics import Metrics
from mimir_dlm_plugin.results.summary import Summary
from mimir_dlm_plugin.utils.files import replace_atomically

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#222222")
_LINE_STYLES = ("solid", "dashed", "dotted", "dashdot")
MEMBER_COLOUR, NONMEMBER_COLOUR = _COLOURS[1], _COLOURS[0]
FIGURE_CREATOR = "mimir-dlm report"
STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    # Publishers reject the default, Type 3 fonts.
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "mimir-dlm",
    "text.parse_math": False,
}


def get_line_style(index: int) -> tuple[str, Any]:
    return _COLOURS[index % len(_COLOURS)], _LINE_STYLES[index // len(_COLOURS) % len(_LINE_STYLES)]


def _create_axes(width: float, height: float, left: float = 0.6, bottom: float = 0.5) -> Any:
    """Create axes with fixed margins, in inches. An automatic layout would render every chart twice."""
    bounds = (left / width, bottom / height, 1 - (left + 0.2) / width, 1 - (bottom + 0.12) / height)
    return Figure((width, height)).add_axes(bounds)


@matplotlib.rc_context(STYLE)
def render_figure(figure: Figure, file_format: str) -> bytes:
    """Return the content of a "pdf" or "svg" file. It has no date, so equal figures give equal files."""
    buffer = io.BytesIO()
    omitted_fields = ("CreationDate",) if file_format == "pdf" else ("Date", "Format", "Type")
    figure.savefig(buffer, format=file_format, metadata=dict.fromkeys(omitted_fields) | {"Creator": FIGURE_CREATOR})
    return buffer.getvalue()


def encode_data_uri(svg: bytes) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()


def _encode_axes(axes: Any) -> str:
    return encode_data_uri(render_figure(axes.figure, "svg"))


def draw_roc(axes: Any, attacks: Sequence[Metrics], *, logarithmic: bool, legend_keys: Sequence[str] = ()) -> None:
    """An attack's line style is that of its index in `legend_keys`, or else in `attacks`."""
    for index, attack in enumerate(attacks):
        key, members, nonmembers = attack.key, attack.member_scores, attack.nonmember_scores
        if not (len(members) and len(nonmembers)):
            continue
        fpr, tpr, _ = roc_curve(
            np.repeat([1, 0], [len(members), len(nonmembers)]), np.concatenate([members, nonmembers])
        )
        colour, line_style = get_line_style(legend_keys.index(key) if legend_keys else index)
        axes.plot(
            fpr, tpr, color=colour, linestyle=line_style, linewidth=1.4, label=f"{key} ({np.trapezoid(tpr, fpr):.3f})"
        )
    axes.plot([0, 1], [0, 1], color="#aaaaaa", linewidth=0.8, zorder=0)
    axes.set(xlabel="False-positive rate", ylabel="True-positive rate")
    if logarithmic:
        ticks = 10.0 ** np.arange(-np.ceil(np.log10(max(10, *(attack.nonmembers for attack in attacks)))), 1)
        axes.set(xlim=(ticks[0], 1), ylim=(ticks[0], 1.05), xscale="log", yscale="log")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_ticks(ticks, [f"{tick:g}" for tick in ticks])
            axis.set_minor_locator(NullLocator())
    else:
        axes.set(xlim=(0, 1), ylim=(0, 1.01))


@matplotlib.rc_context(STYLE)
def save_roc_plots(directory: Path, summary: Summary) -> None:
    for name, logarithmic in (("roc_curves.png", False), ("roc_curves_low_fpr.png", True)):
        axes = _create_axes(6.4, 4.8, left=0.75)
        draw_roc(axes, list(summary.attacks.values()), logarithmic=logarithmic)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(loc="lower right", fontsize=7, title="Attack (AUC)")
        with replace_atomically(directory / name) as temporary_path:
            axes.figure.savefig(temporary_path, format="png", dpi=150)


@matplotlib.rc_context(STYLE)
def plot_roc(attacks: Sequence[Metrics], *, logarithmic: bool) -> str:
    axes = _create_axes(4.2, 3.8, left=0.7)
    draw_roc(axes, attacks, logarithmic=logarithmic)
    return _encode_axes(axes)


@matplotlib.rc_context(STYLE)
def plot_histogram(members: Array, nonmembers: Array) -> str:
    axes = _create_axes(2.6, 1.5, left=0.2, bottom=0.3)
    draw_histogram(axes, members, nonmembers)
    return _encode_axes(axes)


def draw_histogram(axes: Any, members: Array, nonmembers: Array) -> None:
    # Clip extreme scores into the end bins, so that an outlier does not put all other scores in a single bin.
    all_scores = np.concatenate([members, nonmembers])
    low, high = np.quantile(all_scores, [0.005, 0.995]) if len(all_scores) else (0, 0)
    edges = np.linspace(low, high, 25) if high - low > 1e-9 else np.linspace(low - 0.5, low + 0.5, 25)
    for scores, colour in ((nonmembers, NONMEMBER_COLOUR), (members, MEMBER_COLOUR)):
        counts = np.histogram(scores.clip(edges[0], edges[-1]), edges)[0]
        axes.stairs(counts / max(len(scores), 1), edges, fill=True, alpha=0.55, color=colour)
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(3))


@matplotlib.rc_context(STYLE)
def plot_auc_against_pass_count(attacks: Sequence[Metrics]) -> str:
    """Plot AUC against passes per text. Points carry their legend number, since many attacks have equal cost."""
    axes, point_count_by_cost = _create_axes(4.2, 3.8, left=0.7), defaultdict[int, int](int)
    for index, metrics in enumerate(attacks):
        if (passes_per_text := metrics.result.passes_per_text) is not None:
            cost, colour = sum(passes_per_text.values()), get_line_style(index)[0]
            auc, low, high = metrics.auc
            axes.errorbar(cost, auc, [[auc - low], [high - auc]], fmt="o", color=colour, elinewidth=0.5, markersize=4)
            point_count_by_cost[round(cost)] += 1
            is_label_on_right = point_count_by_cost[round(cost)] % 2 == 1
            axes.annotate(
                index + 1,
                (cost, auc),
                (5 if is_label_on_right else -5, -3),
                textcoords="offset points",
                ha="left" if is_label_on_right else "right",
                color=colour,
                size=8,
            )
    axes.axhline(0.5, color="#aaaaaa", linewidth=0.8, zorder=0)
    axes.set_xscale("symlog", linthresh=1, linscale=0.3)
    ticks = [0, *(4**exponent for exponent in range(8) if 4 ** (exponent - 1) <= max(point_count_by_cost, default=1))]
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set(xlabel="Forward passes per text, all models", ylabel="AUC", xlim=(-0.4, ticks[-1] * 1.3))
    return _encode_axes(axes)


@matplotlib.rc_context(STYLE)
def plot_feature_curves(curves: dict[str, list[list[float]]]) -> dict[str, str]:
    """For each feature group, plot the mean of each class with a 95% confidence band."""
    groups: dict[str, dict[float, Any]] = defaultdict(dict)
    for name, moments in curves.items():
        group, _, ratio = name.partition("/")
        groups[group][float(ratio)] = moments
    charts = {}
    for group, points in groups.items():
        axes, values = _create_axes(2.6, 1.7, left=0.62, bottom=0.3), np.array(list(points.values()))
        for label, colour in enumerate((NONMEMBER_COLOUR, MEMBER_COLOUR)):
            mean, half_width = values[:, label, 0], 1.96 * values[:, label, 1]
            axes.plot(list(points), mean, color=colour, marker=".")
            axes.fill_between(list(points), mean - half_width, mean + half_width, color=colour, alpha=0.2, linewidth=0)
        axes.set_xticks(list(points)[:: math.ceil(len(points) / 5)])
        axes.yaxis.set_major_locator(MaxNLocator(3))
        axes.yaxis.set_major_formatter(lambda value, _: f"{value:.5g}")
        charts[group] = _encode_axes(axes)
    return charts


@matplotlib.rc_context(STYLE)
def plot_importance(auc_decreases: dict[str, list[float]]) -> str:
    groups = sorted(auc_decreases, key=lambda group: auc_decreases[group][0])
    value, low, high = np.array([auc_decreases[group] for group in groups]).T
    axes = _create_axes(4.6, 0.8 + 0.24 * len(groups), left=1.6)
    axes.barh(groups, value, xerr=[value - low, high - value], color=_COLOURS[5], error_kw={"linewidth": 0.7})
    axes.axvline(0, color="#222222", linewidth=0.8)
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.set(xlabel="AUC lost without the group")
    return _encode_axes(axes)
