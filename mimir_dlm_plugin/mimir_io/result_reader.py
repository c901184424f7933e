"""Reads a run directory in MIMIR's formats. Its files are not modified; results known to be wrong are excluded."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from mimir_dlm_plugin.core.errors import AuditError, OutputDirectoryConflictError
from mimir_dlm_plugin.core.texts import NONMEMBER, Record, Texts, tabulate_records
from mimir_dlm_plugin.data.layouts import parse_passage
from mimir_dlm_plugin.data.rows import Row
from mimir_dlm_plugin.mimir_io.config import Config, read_config
from mimir_dlm_plugin.mimir_io.datasets import SPLIT_BY_SIDE, create_texts, load_side
from mimir_dlm_plugin.results.identity import get_config_source
from mimir_dlm_plugin.results.run import Run
from mimir_dlm_plugin.results.schema import KNOWN_EXAMPLES, Result
from mimir_dlm_plugin.settings import ColumnSettings
from mimir_dlm_plugin.utils.files import read_json, sanitize_filename
from mimir_dlm_plugin.utils.stored_formats import infer_access

RAW_DATA_FILENAME = "raw_data.json"
ORIGIN_MIMIR_FILE = "MIMIR's file"
_RESULTS_SUFFIX = "_results.json"


def is_mimir_directory(run_directory: Path) -> bool:
    return (run_directory / "config.json").is_file() and "dataset_member" in read_json(run_directory / "config.json")


def read_saved_texts(run_directory: Path, config: Config | None, run: Run | None = None) -> Texts:
    """Return the texts saved in `run_directory`, or load the token arrays that it names."""
    if config is not None and config["pretokenized"]:
        paths = {
            f"presampled_dataset_{side}": path for side, path in (run.data["source"]["arrays"] if run else {}).items()
        }
        texts = create_texts(config | paths, {side: load_side(config | paths, side).items for side in SPLIT_BY_SIDE})
    elif config is not None:
        texts = create_texts(config, read_json(run_directory / RAW_DATA_FILENAME))
    else:
        assert run is not None
        row_ids = {
            *zip(run.texts["side"], run.texts["row"], strict=True),
            *((note["side"], note["row"]) for note in run.left_out),
        }
        records = [
            Record(
                side,
                row,
                (parse_passage(Row(f"{run_directory / RAW_DATA_FILENAME}, {side} row {row}", item), ColumnSettings()),),
            )
            for side, items in reversed(read_json(run_directory / RAW_DATA_FILENAME).items())
            for row, item in zip(sorted(row for row_side, row in row_ids if row_side == side), items, strict=False)
        ]
        texts = Texts(records, {})
    return replace(texts, source=run.data["source"]) if run else texts


def import_results(run_directory: Path, run: Run, texts: Texts, *, causal: bool) -> Run:
    """Add MIMIR's results to the new `run`. Raise if they are from another experiment."""
    config = read_config(run_directory / "config.json")
    # MIMIR stores no fingerprint. A local model is compared by directory name, since it may have been moved.
    stored_name, target_name = (
        Path(name).name if Path(run.target["name"]).is_dir() else name
        for name in (config["base_model"], run.target["name"])
    )
    has_same_texts = read_saved_texts(run_directory, config).fingerprint == texts.fingerprint
    for description, is_equal in {
        "model or revision": (stored_name, config["revision"]) == (target_name, run.target["revision"]),
        "texts": has_same_texts,
        "--random_seed": config["random_seed"] == run.settings["random_seed"],
        "--max_length": run.settings["max_length"] is None,
    }.items():
        if not is_equal:
            raise OutputDirectoryConflictError(f"the directory contains a MIMIR run with other {description}")
    _read_results(run_directory, config, run, causal=causal)
    return run


def load_mimir_run(run_directory: Path) -> Run:
    """Load a directory that only MIMIR has written to, without opening a model."""
    config = read_config(run_directory / "config.json")
    texts = read_saved_texts(run_directory, config)
    run = Run(
        settings={"random_seed": config["random_seed"], "max_length": None},
        target={
            "name": config["base_model"],
            "location": None,
            "revision": config["revision"],
            "fingerprint": "not recorded",
        },
        data={"fingerprint": texts.fingerprint, "source": texts.source, "random_assignment": False},
        texts=tabulate_records(texts.records),
        cut=[],
        left_out=[],
        alike=[],
        notes=["MIMIR scores every model from left to right. If this one is masked, redo these with `mimir-dlm add`."],
    )
    run.identity = run.get_identity()._replace(source=get_config_source(config))
    _read_results(run_directory, config, run, causal=True)
    if not run.attacks:
        raise AuditError(f"{run_directory} contains no usable results. {' '.join(run.notes[1:])}")
    return run


def _read_results(run_directory: Path, config: Config, run: Run, *, causal: bool) -> None:
    paths = sorted(run_directory.glob(f"*{_RESULTS_SUFFIX}"))
    run.data["mimir_files"] = [path.name for path in paths]
    reference_labels = [
        sanitize_filename(name.split("/")[-1]) for name in (config["ref_config"] or {}).get("models", [])
    ]
    for path in paths:
        key = path.name.removesuffix(_RESULTS_SUFFIX).replace("AllAttacks.LOSS", "loss")
        name, _, label = key.partition("-")
        if reason := _get_exclusion_reason(
            name, causal=causal, has_ambiguous_label=reference_labels.count(sanitize_filename(label)) > 1
        ):
            run.notes.append(f"{path.name} is not shown: {reason}.")
            continue
        result = _parse_result(name, read_json(path), config, run, path)
        if name == "ref" and sanitize_filename(label) in reference_labels:
            result.reference = sanitize_filename(label)
            location, _, revision = config["ref_config"]["models"][reference_labels.index(result.reference)].partition(
                ":"
            )
            location = str(Path(location).resolve()) if Path(location).is_dir() else location
            run.references[result.reference] = {
                "name": location,
                "location": location,
                "revision": revision or None,
                "fingerprint": None,
            }
        if all(map(len, run.split_by_membership(result.values))):
            run.attacks[sanitize_filename(key)] = result
    if run.attacks:
        run.notes.append("MIMIR's own files are unchanged, so their bootstrap_roc_auc_mean is still 1 - AUC.")


def _get_exclusion_reason(name: str, *, causal: bool, has_ambiguous_label: bool) -> str | None:
    if not causal:
        return "MIMIR scored this masked model as if it were left-to-right"
    if name == "AllAttacks.REFERENCE_BASED":
        return "on Python 3.11 and later MIMIR caps every ref score at 0. Redo it with --attack ref"
    if name == "ref" and has_ambiguous_label:
        return "two reference models share its name, and MIMIR kept their minimum. Redo it with --attack ref"
    if name in ("ne", "AllAttacks.NEIGHBOR"):
        return "MIMIR kept the worst neighbour, not the mean. Redo it with --attack ne"
    return None


def _parse_result(name: str, content: Any, config: Config, run: Run, path: Path) -> Result:
    # MIMIR's gradnorm has the wrong sign, so it is the only attack whose higher score means member.
    sign = 1 if name == "gradnorm" else -1
    try:
        predictions = [
            content["predictions"][side][row - 1] for side, row in zip(run.texts["side"], run.texts["row"], strict=True)
        ]
    except (KeyError, IndexError, TypeError) as error:
        raise AuditError(
            f"{path} does not have one prediction for each text of the run. Move the file elsewhere."
        ) from error
    result = Result(
        name,
        [sign * score if math.isfinite(score) else None for score in predictions],
        access=infer_access(name, {}),
        origin=ORIGIN_MIMIR_FILE,
    )
    if name == "recall":
        result.options = config["recall_config"] or {"num_shots": 1}
        result.knowledge = KNOWN_EXAMPLES
    for index, (side, row) in enumerate(zip(run.texts["side"], run.texts["row"], strict=True)):
        in_prefix = name == "recall" and side == NONMEMBER and row <= result.options["num_shots"]
        if in_prefix or result.scores[index] is None:
            result.scores[index] = None
            result.left_out.append(
                {"side": side, "row": row, "reason": "in the prefix" if in_prefix else "MIMIR gave NaN"}
            )
    return result
