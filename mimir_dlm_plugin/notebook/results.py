"""The result classes of the Python API, and the conversion of the internal results to them."""

from collections.abc import Iterable
from dataclasses import fields, replace
from typing import Any

lazy import pandas as pd
lazy from matplotlib.figure import Figure

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.results import extraction_summary, run, summary, sweep_analysis
lazy from mimir_dlm_plugin.notebook import display, figures
lazy from mimir_dlm_plugin.report import tables
lazy from mimir_dlm_plugin.report.extraction import build_span_columns
lazy from mimir_dlm_plugin.report.page import render_run_page
lazy from mimir_dlm_plugin.runs.output import iterate_score_rows


class Summary(summary.Summary):
    """The statistics, verdict and gates of an audit."""

    def to_frame(self) -> pd.DataFrame:
        """Return one row per attack, with the columns of a report's results.csv."""
        return _create_frame(tables.build_tidy_rows({self.run.target["name"]: self}))

    def plot(self, kind: str | None = None, *, metric: str | None = None) -> Figure:
        """Plot "roc", "log_roc", "scores" (histograms) or "attacks" (`metric` with its interval)."""
        _require_results(self.run.attacks)
        return figures.plot_audit(self, kind, metric)

    def to_html(self) -> str:
        """Return the complete page of report.html."""
        _require_results(self.run.attacks)
        return render_run_page(self)

    def _repr_html_(self) -> str | None:
        return display.render_audit(self) if self.run.attacks else None


class Run(run.Run):
    """The result of `audit`, `score` or `add`, with the fields of run.json."""

    def summary(self) -> Summary:
        """Return the metrics, the controls and the verdict."""
        return Summary(self)

    def to_frame(self) -> pd.DataFrame:
        """Return one row per text, with the columns of scores.csv. A higher score means member."""
        _require_results(self.attacks)
        return _create_frame(iterate_score_rows(self.summary()))

    def plot(self, kind: str | None = None, *, metric: str | None = None) -> Figure:
        """Return `summary().plot(kind)`: by default the ROC curves or, for `score`, the histograms."""
        return self.summary().plot(kind, metric=metric)

    def to_html(self) -> str:
        """Return the complete page of report.html."""
        return self.summary().to_html()

    def _repr_html_(self) -> str | None:
        return self.summary()._repr_html_()


class ExtractionSummary(extraction_summary.ExtractionSummary):
    """The recovery counts, verdict and gates of an extraction."""

    def to_frame(self) -> pd.DataFrame:
        """Return one row per span type, with its counts of distinct values."""
        _require_results(self.run.spans)
        return pd.DataFrame(
            {"span_type": span_type, **vars(recovery)}
            | dict(zip(("memorised", "memorised_low", "memorised_high"), recovery.memorised, strict=True))
            for span_type, recovery in self.recovery.items()
        )

    def plot(self) -> Figure:
        """Plot the fraction of each span type that the target and its controls recover."""
        _require_results(self.run.spans)
        return figures.plot_extraction(self)

    def to_html(self) -> str:
        """Return the complete page of report.html. It has the recovered texts if `show_texts` was set."""
        _require_results(self.run.spans)
        return render_run_page(self)

    def _repr_html_(self) -> str | None:
        return display.render_extraction(self) if self.run.spans else None


class ExtractionRun(extraction_summary.ExtractionRun):
    """The result of `extract`, or of `audit` without non-members, with the fields of extraction.json."""

    def summary(self) -> ExtractionSummary:
        """Return the rates of recovery, the decoy test and the verdict."""
        return ExtractionSummary(self)

    def to_frame(self) -> pd.DataFrame:
        """Return one row per span, with the columns of extraction.csv."""
        _require_results(self.spans)
        return pd.DataFrame(build_span_columns(self.summary()))

    def plot(self) -> Figure:
        """Return `summary().plot()`."""
        return self.summary().plot()

    def to_html(self) -> str:
        """Return `summary().to_html()`."""
        return self.summary().to_html()

    def _repr_html_(self) -> str | None:
        return self.summary()._repr_html_()


class SweepSummary(sweep_analysis.SweepSummary):
    """Several audits: their series of checkpoints, the paired tests, and the selected checkpoint."""

    def to_frame(self) -> pd.DataFrame:
        """Return one row per run and attack, with the columns of results.csv."""
        return _create_frame(tables.build_tidy_rows({point.name: point.summary for point in self.points}))

    def plot(self, kind: str | None = None, *, metric: str | None = None) -> Figure:
        """Return a figure of the report, by its file name. The default is the first that the runs have data for."""
        _require_results(self.points)
        return figures.plot_sweep(self, kind, metric)

    def _repr_html_(self) -> str | None:
        return display.render_sweep(self) if self.points else None


def convert_run(internal_run: run.Run | extraction_summary.ExtractionRun) -> Any:
    return (Run if isinstance(internal_run, run.Run) else ExtractionRun)(**_get_field_values(internal_run))


def convert_sweep(sweep: sweep_analysis.SweepSummary) -> SweepSummary:
    series = [
        replace(item, points=[replace(point, summary=_convert_summary(point.summary)) for point in item.points])
        for item in sweep.series
    ]
    return replace(SweepSummary(**_get_field_values(sweep)), series=series)


def _convert_summary(internal_summary: summary.Summary) -> Summary:
    """Keep the statistics that are already computed, which are in the instance's dictionary."""
    converted = Summary(Run(**_get_field_values(internal_summary.run)))
    vars(converted).update(vars(internal_summary) | vars(converted))
    return converted


def _get_field_values(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in fields(instance)}


def _create_frame(rows: Iterable[list[Any]]) -> pd.DataFrame:
    header, *records = rows
    return pd.DataFrame(records, columns=header)


def _require_results(results: object) -> None:
    if not results:
        raise AuditError("The run has no results, because it was made with dry_run=True.")
