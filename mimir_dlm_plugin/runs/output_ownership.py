"""Ensures that a run replaces only the files that an earlier run wrote."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from mimir_dlm_plugin.core.errors import AuditError, OutputDirectoryConflictError
from mimir_dlm_plugin.mimir_io.result_reader import RAW_DATA_FILENAME
from mimir_dlm_plugin.mimir_io.result_writer import INPUT_FILES, PLOT_FILES
from mimir_dlm_plugin.report.summary_file import GENERATOR
from mimir_dlm_plugin.results.run import Run
from mimir_dlm_plugin.utils.stored_formats import SUMMARY_FORMAT


def list_output_files(run: Run, keys: Iterable[str], *, has_config: bool) -> list[str]:
    """Return the names of the files that are derived from run.json, for a run that has the attacks `keys`."""
    filenames = [SUMMARY_FORMAT.filename, "scores.csv", "report.html"]
    if run.labelled:
        filenames += [*PLOT_FILES, *(f"{key}_results.json" for key in keys)]
    if run.settings["save_texts"] and "mimir_files" not in run.data:
        filenames += INPUT_FILES if has_config else [RAW_DATA_FILENAME]
    return filenames


def check_output_files(directory: Path, run: Run, keys: list[str], stored_run: Run | None, *, has_config: bool) -> None:
    """Raise if writing `run` with the attacks `keys` would replace a file that no run of these inputs wrote."""
    owned_filenames = _read_manifest(directory, run, is_stored=stored_run is not None)
    if stored_run is not None:
        # A user's file may have the name of summary.json, which format 1 did not have.
        owned_filenames |= set(list_output_files(stored_run, stored_run.attacks, has_config=has_config)) - {
            SUMMARY_FORMAT.filename
        }
    if "mimir_files" in run.data:
        # These are renamed before they are replaced.
        owned_filenames |= {*run.data["mimir_files"], *PLOT_FILES}
    feature_files = [f"{key}_features.csv" for key in keys]
    owned_filenames |= {name for name in feature_files if _starts_with(directory / name, b"side,row,")}
    foreign_filenames = [
        name
        for name in (*list_output_files(run, keys, has_config=has_config), *feature_files)
        if name not in owned_filenames and (directory / name).exists()
    ]
    if foreign_filenames:
        raise OutputDirectoryConflictError(
            f"the directory contains a {' and a '.join(foreign_filenames)} that is not from this run",
            remedy="Pass another --out, or move those files elsewhere. Keep queries/, which caches the forward passes.",
        )


def _read_manifest(directory: Path, run: Run, *, is_stored: bool) -> set[str]:
    """summary.json lists the files of its run, so they are known even if run.json was lost."""
    with contextlib.suppress(AuditError), SUMMARY_FORMAT.read(directory) as content:
        fingerprints = {"target": run.target["fingerprint"], "texts": run.data["fingerprint"]}
        if content["generator"] == GENERATOR and (is_stored or content["fingerprints"] == fingerprints):
            return set(content["files"])
    return set()


def _starts_with(path: Path, prefix: bytes) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(len(prefix)) == prefix
    return False
