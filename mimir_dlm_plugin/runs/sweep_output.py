"""Writes the files of a directory that has the runs of a sweep below it."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.report.summary_file import GENERATOR
from mimir_dlm_plugin.report.sweep_summary import serialize_sweep
from mimir_dlm_plugin.results.sweep_analysis import SweepSummary
from mimir_dlm_plugin.runs.reporting import check_report_directory, write_parent_report
from mimir_dlm_plugin.utils.files import check_writable, lock_directory
from mimir_dlm_plugin.utils.stored_formats import SUMMARY_FORMAT


def check_sweep_directory(directory: Path) -> None:
    """Raise `AuditError` if `write_sweep_directory` would fail, or would replace a file that no sweep wrote."""
    check_writable(directory)
    check_report_directory(directory)
    path = directory / SUMMARY_FORMAT.filename
    if not path.exists():
        return
    with contextlib.suppress(AuditError), SUMMARY_FORMAT.read(directory) as content:
        if content["generator"] == GENERATOR and "selection" in content:
            return
    raise AuditError(f"{path} is not from a sweep, so it is not replaced. Pass another --out, or move that file.")


def write_sweep_directory(directory: Path, run_directories: Sequence[Path]) -> SweepSummary:
    """Write the report, its tables and figures, and summary.json, all from the stored runs."""
    with lock_directory(directory, wait=True):
        check_sweep_directory(directory)
        sweep = write_parent_report(directory, run_directories)
        SUMMARY_FORMAT.write(directory, serialize_sweep(sweep))
    return sweep
