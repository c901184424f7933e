"""The files of a report over runs: the page, the tables and the figures."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from urllib.parse import quote

from matplotlib.figure import Figure

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.report import charts, comparison_charts, page, paper_table, tables
from mimir_dlm_plugin.report.comparison import Comparison, select_metric
from mimir_dlm_plugin.report.redaction import Redactor
from mimir_dlm_plugin.report.sweep_page import render_sweep_page
from mimir_dlm_plugin.results.exposure import Highlights
from mimir_dlm_plugin.results.extraction_schema import TEXT_COLUMN
from mimir_dlm_plugin.results.extraction_summary import ExtractionSummary
from mimir_dlm_plugin.results.metric_selection import Metric
from mimir_dlm_plugin.results.summary import Summary
from mimir_dlm_plugin.results.sweep_analysis import SweepSummary, analyze_sweep
from mimir_dlm_plugin.utils.files import replace_atomically, write_text

PAGE_FILENAME = "report.html"
TABLE_FILENAMES = {".csv": "results.csv", ".md": "table.md", ".tex": "table.tex"}
_FIGURE_FILENAMES = [
    f"figures/{name}.{file_format}"
    for name in ("attacks", "roc", *comparison_charts.TREND_AXES)
    for file_format in ("pdf", "svg")
]


def list_report_files(output_directory: Path) -> list[Path]:
    return [output_directory / name for name in (PAGE_FILENAME, *TABLE_FILENAMES.values(), *_FIGURE_FILENAMES)]


def check_replaceable(paths: Iterable[Path]) -> None:
    """Raise `AuditError` if any of `paths` holds something that `report` did not write."""
    for path in paths:
        if path.is_dir() or (path.exists() and path.stat().st_size and not _is_report_file(path)):
            raise AuditError(f"{path} exists and is not a report, so it is not replaced. Pass another --out.")


def _is_report_file(path: Path) -> bool:
    if path.suffix in (".pdf", ".svg"):
        return charts.FIGURE_CREATOR.encode() in path.read_bytes()
    return tables.is_exported_file(path)


@dataclass(frozen=True)
class Report:
    """Each mapping is by run name."""

    directories: Mapping[str, Path]
    """A run in memory has none."""
    audits: Mapping[str, Summary]
    extractions: Mapping[str, ExtractionSummary]
    requested_metric: Metric | None
    is_from_parent: bool
    """Whether the runs were found below a parent directory, and not listed one by one."""
    highlights: dict[str, Highlights] = field(default_factory=dict)

    @cached_property
    def comparison(self) -> Comparison:
        return Comparison(self.audits, select_metric(self.audits.values(), self.requested_metric))

    @cached_property
    def sweep(self) -> SweepSummary:
        return analyze_sweep(self.audits)

    @cached_property
    def _tables(self) -> dict[str, str]:
        table = paper_table.build_paper_table(self.comparison)
        return {
            ".csv": tables.to_csv(tables.build_tidy_rows(self.audits, self.requested_metric)),
            ".md": paper_table.format_markdown(table),
            ".tex": paper_table.format_latex(table),
        }

    @cached_property
    def _trend_figures(self) -> dict[str, Figure]:
        selected = self.sweep.selected
        return comparison_charts.plot_trends(self.comparison, selected.run_names if selected else ())

    @cached_property
    def _trend_svgs(self) -> dict[str, bytes]:
        return {name: charts.render_figure(figure, "svg") for name, figure in self._trend_figures.items()}

    def redact(self, redactor: Redactor) -> Report:
        pairs = {name: redactor.redact_run(run, self.highlights.get(name, [])) for name, run in self.audits.items()}
        return replace(
            self,
            audits={name: summary for name, (summary, _) in pairs.items()},
            extractions={name: redactor.redact_extraction(summary) for name, summary in self.extractions.items()},
            highlights={name: pairs[name][1] for name in self.highlights},
        )

    def write_file(self, path: Path) -> None:
        if path.suffix == ".html":
            self._write_page(path)
        elif self.is_from_parent or self.requested_metric:
            write_text(path, self._tables[path.suffix])
        else:
            write_text(path, tables.export_table(self.audits, path.suffix))

    def write_directory(self, output_directory: Path) -> None:
        self._write_page(output_directory / PAGE_FILENAME)
        if not self.audits:
            return
        for suffix, filename in TABLE_FILENAMES.items():
            write_text(output_directory / filename, self._tables[suffix])
        figures = self._trend_figures | {
            "attacks": comparison_charts.plot_attacks(self.comparison),
            "roc": comparison_charts.plot_roc_curves(self.comparison),
        }
        for path in (output_directory / filename for filename in _FIGURE_FILENAMES):
            if (figure := figures.get(path.stem)) is None:
                # A figure of an earlier report would contradict this one.
                path.unlink(missing_ok=True)
                continue
            svg = self._trend_svgs.get(path.stem) if path.suffix == ".svg" else None
            with replace_atomically(path) as temporary_path:
                temporary_path.write_bytes(svg or charts.render_figure(figure, path.suffix[1:]))

    def _write_page(self, path: Path) -> None:
        if len(self.audits) < (1 if self.is_from_parent else 2):
            runs = [(name, run, self.highlights.get(name, [])) for name, run in self.audits.items()]
            page.write_named_page(path, runs, list(self.extractions.items()))
            return
        content = render_sweep_page(
            self.comparison,
            self.sweep,
            svg_by_name=self._trend_svgs,
            exports={filename: self._tables[suffix] for suffix, filename in TABLE_FILENAMES.items()},
            links={
                name: quote(os.fsencode(run_page.relative_to(path.parent.resolve(), walk_up=True).as_posix()))
                for name, directory in self.directories.items()
                if (run_page := directory / PAGE_FILENAME).exists()
            },
            highlights=self.highlights,
            extractions=self.extractions,
        )
        has_secrets = any(TEXT_COLUMN in summary.run.spans for summary in self.extractions.values())
        write_text(path, content, private=has_secrets or any(self.highlights.values()))
