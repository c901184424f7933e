"""The `report` command: reads runs, and writes a page, a table, or a directory with both and the figures."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.report import files, tables
from mimir_dlm_plugin.report.page import get_run_names
from mimir_dlm_plugin.report.redaction import Redactor
from mimir_dlm_plugin.results.extraction_summary import ExtractionSummary
from mimir_dlm_plugin.results.metric_selection import Metric
from mimir_dlm_plugin.results.summary import Summary
from mimir_dlm_plugin.results.sweep_analysis import SweepSummary
from mimir_dlm_plugin.runs.discovery import find_runs, is_extraction, is_run, read_run
from mimir_dlm_plugin.runs.report_sources import NamedSummary, create_unique_name, separate_sources
lazy from mimir_dlm_plugin.runs.resume import restore_audit

log = logging.getLogger("mimir_dlm")
_FILE_SUFFIXES = (".html", *files.TABLE_FILENAMES)


def write_report(
    sources: Any,
    output_path: Path | None,
    *,
    metric: str | None,
    show_texts: bool,
    redactor: Redactor | None,
    options: dict[str, Any],
) -> Path:
    """A directory among `sources` is a run, or has runs below it. Return the path of the page or table."""
    requested_metric = None if metric is None else Metric.parse(metric)
    directories, named_summaries = separate_sources(sources)
    if not (directories or named_summaries):
        raise AuditError("A report needs at least one run directory.")
    parents = [directory for directory in directories if not is_run(directory)]
    run_directories = [
        run_directory
        for directory in directories
        for run_directory in (find_runs(directory) if directory in parents else [directory])
    ]
    if output_path is None:
        if len(directories) > 1 or named_summaries or not parents:
            raise AuditError("`report` needs --out, unless its only argument is a parent directory of runs.")
        output_path = parents[0]
    is_file = output_path.suffix in _FILE_SUFFIXES and not output_path.is_dir()
    if is_file:
        files.check_replaceable([output_path])
    elif output_path.is_dir() or not (output_path.suffix or output_path.exists()):
        check_report_directory(output_path)
    else:
        raise AuditError(f"--out must be a directory or end in {', '.join(_FILE_SUFFIXES)}, not {output_path.name}.")
    has_page = not is_file or output_path.suffix == ".html"
    if not has_page and (extraction := next(filter(is_extraction, directories), None)):
        raise AuditError(f"{extraction} is an extraction, which only an .html report shows. See its extraction.csv.")
    if not has_page and any(isinstance(summary, ExtractionSummary) for _, summary in named_summaries):
        raise AuditError("Only an .html report shows an extraction. Its to_frame() returns a table.")
    if show_texts and any(isinstance(summary, Summary) for _, summary in named_summaries):
        raise AuditError("show_texts needs a run's directory, since a run in memory has no texts. Pass its `out`.")

    is_from_parent = bool(parents) or isinstance(sources, SweepSummary)
    report = _read_report(run_directories, requested_metric, named_summaries, is_from_parent=is_from_parent)
    if not has_page and not report.audits:
        raise AuditError(f"{directories[0]} has only extractions, which only an .html report shows.")
    if show_texts and has_page:
        for name in report.audits:
            directory = report.directories[name]
            restored_audit = restore_audit(directory, ["loss"], None, [], options | {"show_texts": True})
            report.highlights[name] = restored_audit.highlight_stored_run(directory, read_run(directory))
    if redactor:
        report = report.redact(redactor)
    if is_file:
        report.write_file(output_path)
        return output_path
    report.write_directory(output_path)
    return output_path / files.PAGE_FILENAME


def write_parent_report(parent_directory: Path, run_directories: Sequence[Path] | None = None) -> SweepSummary:
    """Write report.html, the tables and the figures into `parent_directory`, and return the analysis that they show.

    They cover `run_directories`, or else every run below `parent_directory`.
    """
    check_report_directory(parent_directory)
    report = _read_report(run_directories or find_runs(parent_directory), None, is_from_parent=True)
    report.write_directory(parent_directory)
    return report.sweep


def check_report_directory(output_directory: Path) -> None:
    """Raise `AuditError` if writing a report's files into `output_directory` would replace any other file."""
    if is_run(output_directory):
        raise AuditError(f"{output_directory} holds a run, whose report.html would be replaced. Pass another --out.")
    files.check_replaceable(files.list_report_files(output_directory))


def _read_report(
    run_directories: Sequence[Path],
    metric: Metric | None,
    named_summaries: Sequence[NamedSummary] = (),
    *,
    is_from_parent: bool,
) -> files.Report:
    paths = list(dict.fromkeys(directory.resolve() for directory in run_directories))
    directories = dict(zip(get_run_names(paths) if paths else [], paths, strict=True))
    summaries = {name: read_run(directory).summary() for name, directory in directories.items()}
    for name, summary in named_summaries:
        summaries[create_unique_name(name, summaries)] = summary
    extractions = {name: summary for name, summary in summaries.items() if isinstance(summary, ExtractionSummary)}
    audits = {name: summary for name, summary in summaries.items() if name not in extractions}
    report = files.Report(directories, audits, extractions, metric, is_from_parent)
    if metric:
        report.comparison.validate_metric()
    if is_from_parent:
        for warning in report.comparison.find_differences():
            log.warning("%s", warning)
    elif text_set_warning := tables.describe_text_sets(audits):
        log.warning("%s", text_set_warning)
    return report
