"""Finds and reads finished runs."""

import logging
from pathlib import Path
from typing import Any

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.mimir_io import result_reader
from mimir_dlm_plugin.results.run import Run
from mimir_dlm_plugin.results.schema import RUN_FILENAME
from mimir_dlm_plugin.utils.stored_formats import CACHE_DIRECTORY, EXTRACTION_FORMAT, SUPERSEDED_DIRECTORY
lazy from mimir_dlm_plugin.results.extraction_summary import ExtractionRun

log = logging.getLogger("mimir_dlm")


def is_extraction(directory: Path) -> bool:
    return (directory / EXTRACTION_FORMAT.filename).exists()


def is_run(directory: Path) -> bool:
    return (
        is_extraction(directory) or (directory / RUN_FILENAME).exists() or result_reader.is_mimir_directory(directory)
    )


def find_runs(parent_directory: Path) -> list[Path]:
    """Return the finished runs at any depth below `parent_directory`, outside hidden directories."""

    def raise_error(error: OSError) -> None:
        raise AuditError(f"Could not search {error.filename} for runs: {error.strerror}.") from error

    run_directories, visited_directories = [], set()
    for directory, subdirectory_names, _ in parent_directory.walk(on_error=raise_error, follow_symlinks=True):
        if directory.resolve() in visited_directories:
            subdirectory_names.clear()
            continue
        visited_directories.add(directory.resolve())
        if is_run(directory):
            run_directories.append(directory)
        elif CACHE_DIRECTORY in subdirectory_names and directory != parent_directory:
            log.warning("%s has a query cache but no %s, so it is not in the report.", directory, RUN_FILENAME)
        subdirectory_names[:] = sorted(
            name
            for name in subdirectory_names
            if not name.startswith(".") and name not in (SUPERSEDED_DIRECTORY, CACHE_DIRECTORY)
        )
    if not run_directories:
        raise AuditError(
            f"{parent_directory} is not a finished run: neither it nor any directory below it has {RUN_FILENAME} or "
            "MIMIR's config.json."
        )
    return run_directories


def read_run(directory: Path) -> Any:
    """Return the `Run` that mimir-dlm or MIMIR wrote in `directory`, or its `ExtractionRun`."""
    if is_extraction(directory):
        return ExtractionRun.read(directory)
    if (directory / RUN_FILENAME).exists():
        return Run.read(directory)
    if result_reader.is_mimir_directory(directory):
        return result_reader.load_mimir_run(directory)
    raise AuditError(f"{directory} is not a finished run: it has neither {RUN_FILENAME} nor MIMIR's config.json.")
