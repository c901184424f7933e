"""The figures that compare runs. The page embeds the same figures that are saved as PDF and SVG."""

import itertools
import math
import textwrap
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from mimir_dlm_plugin.core.query import TARGET
from mimir_dlm_plugin.metrics.roc import Estimate
from mimir_dlm_plugin.report import charts
from mimir_dlm_plugin.report.comparison import Comparison, Condition, combine_estimates
from mimir_dlm_plugin.settings.gates import parse_gates

_STEP, _LOSS, _LEAKAGE = "step", "loss", "leakage"
TREND_AXES = {
    "leakage_against_loss": (_LOSS, _LEAKAGE),
    "leakage_against_step": (_STEP, _LEAKAGE),
    "loss_against_step": (_STEP, _LOSS),
}
_MAX_ANNOTATED_POINT_COUNT, _MAX_ROC_PANEL_COUNT = 8, 12
# With more models or sources, their colours cannot be told apart, and the legend is larger than the plot.
_MAX_NAMED_COLOUR_COUNT = 12
_MAX_LABEL_LENGTH = 90
_MARKERS = "osD^vPX*<>"
type _LegendEntry = tuple[str, Line2D]


class _Point(NamedTuple):
    condition: Condition
    coordinates: dict[str, Estimate]
    is_selected: bool


def _format_label(text: str, width: int = 40) -> str:
    """Wrap a name, and replace the characters that an SVG file cannot contain."""
    if len(text) > _MAX_LABEL_LENGTH:
        text = f"{text[: _MAX_LABEL_LENGTH // 2]}…{text[-_MAX_LABEL_LENGTH // 2 :]}"
    return textwrap.fill("".join(character if character.isprintable() else "?" for character in text), width)


def _create_figure(width: float, height: float, legend: Sequence[_LegendEntry]) -> Figure:
    """`height`, in inches, excludes the legend, which is placed below the axes."""
    labels = [_format_label(label) for label, _ in legend]
    longest_line = max((len(line) for label in labels for line in label.splitlines()), default=0)
    column_count = max(1, int(width / (0.4 + 0.066 * longest_line)))
    legend_height = 0.18 * math.ceil(sum(label.count("\n") + 1 for label in labels) / column_count)
    figure = Figure((width, height + legend_height), layout="constrained")
    if legend:
        figure.legend(
            [handle for _, handle in legend],
            labels,
            loc="outside lower center",
            ncols=column_count,
            columnspacing=1,
            handlelength=1.5,
            handletextpad=0.5,
            frameon=False,
            fontsize=8,
        )
    return figure


def _create_panels(
    titles: Sequence[str], width: float, height: float, legend: Sequence[_LegendEntry], margin: float
) -> Any:
    """Return axes of `width` by `height` inches with shared scales, in rows of up to 3."""
    row_count = math.ceil(len(titles) / 3)
    column_count = math.ceil(len(titles) / row_count)
    figure = _create_figure(margin + width * column_count, 0.4 + height * row_count, legend)
    panels = list(figure.subplots(row_count, column_count, sharex=True, sharey=True, squeeze=False).flat)
    for index, axes in enumerate(panels):
        if index < len(titles):
            axes.set_title(_format_label(titles[index], 28), size=9)
        else:
            axes.remove()
            panels[index - column_count].tick_params(labelbottom=True)
    return panels[: len(titles)]


def _get_error_bars(estimates: Sequence[Estimate]) -> Any:
    values, lows, highs = np.array(estimates).T
    return [values - lows, highs - values]


def _collect_points(comparison: Comparison, selected_runs: Collection[str]) -> Iterator[_Point]:
    for condition, names in comparison.run_names.items():
        coordinates = {} if condition.step is None else {_STEP: Estimate(*[condition.step] * 3)}
        losses = [loss for name in names if (loss := comparison.runs[name].held_out_loss.get(TARGET))]
        leakages = [attack.estimate for name in names if (attack := comparison.get_strongest_attack(name))]
        for dimension, estimates in ((_LOSS, losses), (_LEAKAGE, leakages)):
            if len(estimates) == len(names):
                coordinates[dimension] = combine_estimates(estimates)
        yield _Point(condition, coordinates, all(name in selected_runs for name in names))


def _select_colours(count: int) -> list[Any]:
    """Return `count` distinct colours: the palette of the other charts, or a gradient if that has too few."""
    colours = [charts.get_line_style(index)[0] for index in range(count)]
    return colours if len(set(colours)) == count else list(matplotlib.colormaps["viridis"](np.linspace(0, 0.9, count)))


def _create_series_styles(comparison: Comparison) -> tuple[dict[tuple[str, str], Any], list[_LegendEntry]]:
    """Return the style of each (model, source), and the legend. Colour shows the model, and the marker the source."""
    models, sources = list(dict.fromkeys(condition.model for condition in comparison.run_names)), comparison.sources
    markers = dict(zip(sources, itertools.cycle(_MARKERS), strict=False))
    has_one_model = len(models) == 1
    coloured_names = sources if has_one_model else models
    if len(coloured_names) > _MAX_NAMED_COLOUR_COUNT:
        style = {"color": charts.get_line_style(0)[0], "marker": "o", "ms": 3.5}
        return dict.fromkeys(itertools.product(models, sources), style), []
    colours = dict(zip(coloured_names, _select_colours(len(coloured_names)), strict=True))
    styles: dict[tuple[str, str], Any] = {
        (model, source): {"color": colours[source if has_one_model else model], "marker": markers[source], "ms": 3.5}
        for model in models
        for source in sources
    }
    legend = [] if has_one_model else [(model, Line2D([], [], color=colours[model], linewidth=3)) for model in models]
    if len(sources) > 1:
        overrides: Any = {} if has_one_model else {"color": "#555555", "linestyle": ""}
        legend += [(source, Line2D([], [], **styles[models[0], source] | overrides)) for source in sources]
    return styles, legend


def _get_gate_limit(comparison: Comparison) -> float | None:
    metric = comparison.metric
    gates = [gate for run in comparison.runs.values() for gate in parse_gates(run.run.settings.get("fail_above"))]
    return min(
        (gate.limit for gate in gates if gate.fpr == metric.fpr and (gate.fpr or gate.metric == metric.name)),
        default=None,
    )


def _plot_trend(comparison: Comparison, all_points: Sequence[_Point], x: str, y: str) -> Figure | None:
    points = [point for point in all_points if {x, y} <= point.coordinates.keys()]
    if len({point.coordinates[x].value for point in points}) < 2:
        return None
    styles, legend = _create_series_styles(comparison)
    series = defaultdict(list)
    for point in points:
        series[point.condition.model, point.condition.source].append(point)
    selected_points = [
        (point.coordinates[x].value, point.coordinates[y].value) for point in points if point.is_selected
    ]
    selected_style: Any = {"marker": "o", "ms": 11, "mfc": "none", "mec": "#222222", "mew": 1.2, "linestyle": ""}
    limit_style: Any = {"color": "#b3261e", "linestyle": "dashed", "linewidth": 0.9}
    if selected_points:
        legend.append(("Selected", Line2D([], [], **selected_style)))
    if (limit := _get_gate_limit(comparison) if y == _LEAKAGE else None) is not None:
        legend.append(("Gate", Line2D([], [], **limit_style)))

    axes: Any = _create_figure(3.5, 2.7, legend).subplots()
    for key, series_points in series.items():
        x_values = [point.coordinates[x].value for point in series_points]
        estimates, style = [point.coordinates[y] for point in series_points], styles[key]
        y_values = [estimate.value for estimate in estimates]
        axes.errorbar(x_values, y_values, _get_error_bars(estimates), linewidth=1.2, elinewidth=0.4, **style)
        for point, *position in zip(series_points, x_values, y_values, strict=True):
            is_annotated = len(points) <= _MAX_ANNOTATED_POINT_COUNT or (
                len(series) == 1 and (point.is_selected or point in (points[0], points[-1]))
            )
            if x == _LOSS and point.condition.step is not None and is_annotated:
                axes.annotate(point.condition.step, position, (5, 4), textcoords="offset points", size=7)
    if selected_points:
        axes.plot(*zip(*selected_points, strict=True), **selected_style)
    if limit is not None:
        axes.axhline(limit, **limit_style)
    if y == _LEAKAGE and comparison.metric.chance_level is not None:
        axes.axhline(comparison.metric.chance_level, color="#aaaaaa", linewidth=0.8, zorder=0)
    axis_labels = {
        _STEP: "Training step",
        _LOSS: "Held-out loss (nats per token)",
        _LEAKAGE: f"{comparison.metric.label}, strongest attack",
    }
    axes.set(xlabel=axis_labels[x], ylabel=_format_label(axis_labels[y], 32))
    axes.margins(x=0.08)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=x == _STEP, steps=[1, 2, 5, 10]))
    axes.ticklabel_format(useOffset=False)
    return axes.figure


@matplotlib.rc_context(charts.STYLE)
def plot_trends(comparison: Comparison, selected_runs: Collection[str]) -> dict[str, Figure]:
    """Return leakage, held-out loss and the step against each other, by name. A figure without data is omitted."""
    points = list(_collect_points(comparison, selected_runs))
    return {name: figure for name, axes in TREND_AXES.items() if (figure := _plot_trend(comparison, points, *axes))}


@matplotlib.rc_context(charts.STYLE)
def plot_attacks(comparison: Comparison) -> Figure:
    """Plot the paper table: one panel for each source, one row for each attack, one colour for each checkpoint."""
    checkpoints, sources, labels = comparison.checkpoints, comparison.sources, list(comparison.cells)
    colours = _select_colours(len(checkpoints))
    legend = [
        (name, Line2D([], [], color=colours[index], marker="o", ms=3.5)) for index, name in enumerate(checkpoints)
    ]
    row_height = min(0.2 + 0.05 * len(checkpoints), 1)
    panels = _create_panels(sources, 2.6 if len(sources) < 3 else 1.9, 0.3 + row_height * len(labels), legend, 1.1)
    for condition in comparison.run_names:
        index = checkpoints.index(condition.checkpoint)
        estimates = {
            row_index + 0.7 * ((index + 0.5) / len(checkpoints) - 0.5): combine_estimates(
                [seed.estimate for seed in measurements[condition]]
            )
            for row_index, measurements in enumerate(comparison.cells.values())
            if condition in measurements
        }
        if estimates:
            panels[sources.index(condition.source)].errorbar(
                [estimate.value for estimate in estimates.values()],
                list(estimates),
                xerr=_get_error_bars(list(estimates.values())),
                fmt="o",
                ms=3,
                elinewidth=0.6,
                color=colours[index],
            )
    for axes in panels:
        if comparison.metric.chance_level is not None:
            axes.axvline(comparison.metric.chance_level, color="#aaaaaa", linewidth=0.8, zorder=0)
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    panels[0].set_yticks(range(len(labels)), [_format_label(label.key, 20) for label in labels])
    panels[0].set_ylim(len(labels) - 0.5, -0.5)
    for axes in panels[-panels[0].get_gridspec().ncols :]:
        axes.set_xlabel(comparison.metric.label)
    return panels[0].figure


@matplotlib.rc_context(charts.STYLE)
def plot_roc_curves(comparison: Comparison) -> Figure | None:
    """Plot each model's last checkpoint on each source, at its lowest seed, on logarithmic axes."""
    last_runs = {
        (condition.model, condition.source): (condition, summary)
        for condition, names in comparison.run_names.items()
        if (summary := comparison.runs[names[0]]).run.labelled
    }.values()
    if not 0 < len(last_runs) <= _MAX_ROC_PANEL_COUNT:
        return None
    attacks_by_title = {
        f"{condition.checkpoint}, {condition.source}": [
            attack for attack in summary.attacks.values() if not attack.result.window
        ]
        for condition, summary in last_runs
    }
    keys = sorted({attack.key for attacks in attacks_by_title.values() for attack in attacks})
    legend = [
        (key, Line2D([], [], color=colour, linestyle=line_style))
        for index, key in enumerate(keys)
        for colour, line_style in [charts.get_line_style(index)]
    ]
    size = 2.8 if len(last_runs) < 3 else 2.1
    panels = _create_panels(list(attacks_by_title), size, size, legend, 0.6)
    # The panels share their limits, which the last call sets, so it must be that of the largest sample.
    for axes, attacks in sorted(
        zip(panels, attacks_by_title.values(), strict=True),
        key=lambda item: max(attack.nonmembers for attack in item[1]),
    ):
        charts.draw_roc(axes, attacks, logarithmic=True, legend_keys=keys)
        if not axes.get_subplotspec().is_first_col():
            axes.set_ylabel("")
    return panels[0].figure
