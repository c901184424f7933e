"""Writes a run's output files. run.json precedes the summaries, which the same command can regenerate from it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mimir_dlm_plugin.core.texts import Texts
from mimir_dlm_plugin.mimir_io import result_writer
from mimir_dlm_plugin.report import charts
from mimir_dlm_plugin.report.summary_file import serialize_summary
from mimir_dlm_plugin.report.tables import to_csv
from mimir_dlm_plugin.results import schema
from mimir_dlm_plugin.results.run import Run
from mimir_dlm_plugin.results.summary import Summary
from mimir_dlm_plugin.runs.output_ownership import list_output_files
from mimir_dlm_plugin.runs.scoring import ScoringOutput
from mimir_dlm_plugin.utils.files import write_text
from mimir_dlm_plugin.utils.stored_formats import SUMMARY_FORMAT, SUPERSEDED_DIRECTORY


def write_output_directory(
    output_directory: Path,
    run: Run,
    texts: Texts,
    config: dict[str, Any] | None,
    new_outputs: dict[str, ScoringOutput],
) -> Summary:
    """Write every file but report.html, and return the summary that they show."""
    for key, output in new_outputs.items():
        if output.table is not None:
            row_ids = [
                [run.texts[column][record_index] for column in ("side", "row")]
                for record_index in output.record_indices
            ]
            rows = [row_id + values for row_id, values in zip(row_ids, output.table.features.tolist(), strict=True)]
            write_text(output_directory / f"{key}_features.csv", to_csv([["side", "row", *output.table.names], *rows]))
    if "mimir_files" in run.data:
        replaced_files = [name for name in run.data["mimir_files"] if name.removesuffix("_results.json") in new_outputs]
        is_first_write = not (output_directory / schema.RUN_FILENAME).exists()
        result_writer.archive_original_files(
            output_directory, replaced_files + list(result_writer.PLOT_FILES if is_first_write else ())
        )
    run.write(output_directory)
    summary = run.summary()
    filenames = list_output_files(run, run.attacks, has_config=config is not None)
    SUMMARY_FORMAT.write(output_directory, serialize_summary(summary, filenames))
    if run.settings["save_texts"]:
        result_writer.write_inputs(output_directory, run, texts, config)
    write_text(output_directory / "scores.csv", to_csv(iterate_score_rows(summary)))
    if run.labelled:
        result_writer.write_results(output_directory, run, texts, config, set(new_outputs))
        charts.save_roc_plots(output_directory, summary)
    return summary


def archive_superseded_run(output_directory: Path, stored_run: Run) -> None:
    """Copy run.json into `SUPERSEDED_DIRECTORY`, and move the files of its results there."""
    archive_directory = output_directory / SUPERSEDED_DIRECTORY
    write_text(
        archive_directory / schema.RUN_FILENAME, (output_directory / schema.RUN_FILENAME).read_text(encoding="utf-8")
    )
    for key, result in stored_run.attacks.items():
        for path in (output_directory / f"{key}_results.json", output_directory / f"{key}_features.csv"):
            if result.origin == "mimir-dlm" and path.exists():
                path.move_into(archive_directory)


def iterate_score_rows(summary: Summary) -> Iterator[list[Any]]:
    """Yield the rows of scores.csv: every text of a labelled run, or else the candidates with their p-values."""
    run = summary.run
    record_indices = np.flatnonzero(run.candidate_mask | run.labelled)
    columns = {name: np.array(values)[record_indices].tolist() for name, values in run.texts.items()}
    if (decision := summary.decision) is not None:
        columns |= {"p_value": decision.p_values.tolist(), "flagged": decision.flagged.astype(int).tolist()}
        columns["outlier"] = np.isin(record_indices, summary.outliers).astype(int).tolist()
    for key, metrics in summary.attacks.items():
        columns[key] = [metrics.result.scores[index] for index in record_indices]
        if not run.labelled:
            columns[f"{key}_p_value"] = summary.calibration[key].p_values.tolist()
    yield list(columns)
    yield from map(list, zip(*columns.values(), strict=True))
