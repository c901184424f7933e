"""Writes a run in MIMIR's formats. Unlike elsewhere in this package, a lower score means member."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
lazy from sklearn.metrics import precision_recall_curve, roc_curve

from mimir_dlm_plugin.core.texts import MEMBER, NONMEMBER, Texts
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.metrics import roc
from mimir_dlm_plugin.mimir_io.config import Config
from mimir_dlm_plugin.mimir_io.result_reader import ORIGIN_MIMIR_FILE, RAW_DATA_FILENAME
from mimir_dlm_plugin.results.run import Run
from mimir_dlm_plugin.utils.files import write_json

PLOT_FILES = ("roc_curves.png", "roc_curves_low_fpr.png")
INPUT_FILES = ("config.json", RAW_DATA_FILENAME, "raw_data_lens.json")
_DEFAULT_FPRS = (0.001, 0.01, 0.1)


def archive_original_files(output_directory: Path, filenames: Collection[str]) -> None:
    """Rename the MIMIR files that are about to be replaced."""
    for name in filenames:
        if (output_directory / name).exists() and not (output_directory / f"{name}.original").exists():
            (output_directory / name).rename(output_directory / f"{name}.original")


def write_inputs(output_directory: Path, run: Run, texts: Texts, config: Config | None) -> None:
    if "mimir_files" in run.data:
        return
    if config is not None:
        attack_names = list(dict.fromkeys(result.name for result in run.attacks.values()))
        write_json(
            output_directory / "config.json",
            config | {"blackbox_attacks": attack_names, "openai_config": None},
            indent=4,
        )
        if config["pretokenized"]:
            return
    is_full_doc = config is not None and config["full_doc"]
    items_by_side: dict[str, list[Any]] = {
        side: [
            [passage.to_json() for passage in record.passages] if is_full_doc else record.passages[0].to_json()
            for record in texts.select_records(side)
        ]
        for side in dict.fromkeys(record.side for record in reversed(texts.records))
    }
    write_json(output_directory / RAW_DATA_FILENAME, items_by_side, private=True)
    if config is not None:
        pairs = [] if is_full_doc else zip(items_by_side[MEMBER], items_by_side[NONMEMBER], strict=False)
        write_json(output_directory / "raw_data_lens.json", [[len(text.split()) for text in pair] for pair in pairs])


def write_results(
    output_directory: Path, run: Run, texts: Texts, config: Config | None, new_keys: Collection[str]
) -> None:
    includes_texts = run.settings["save_texts"] and not (config and config["pretokenized"])
    passages = {
        (record.side, record.row): [passage.to_json() for passage in record.passages]
        for record in texts.records
        if includes_texts
    }
    for key, result in run.attacks.items():
        path = output_directory / f"{key}_results.json"
        if result.origin == ORIGIN_MIMIR_FILE or (path.exists() and key not in new_keys):
            continue
        scored_indices = [index for index, score in enumerate(result.scores) if score is not None]
        rows = {
            side: [run.texts["row"][index] for index in scored_indices if run.texts["side"][index] == side]
            for side in (MEMBER, NONMEMBER)
        }
        members, nonmembers = run.scores(key)
        content = {
            "name": f"{key}_threshold",
            "predictions": {MEMBER: (0 - members).tolist(), NONMEMBER: (0 - nonmembers).tolist()},
            "info": {"n_samples": len(members), "n_nonmembers": len(nonmembers), "rows": rows},
            "raw_results": {side: [passages[side, row] for row in rows[side]] for side in rows}
            if includes_texts
            else [],
            **compute_mimir_metrics(members, nonmembers, config["fpr_list"] if config else _DEFAULT_FPRS),
        }
        write_json(path, content, private=includes_texts)


def compute_mimir_metrics(members: Array, nonmembers: Array, fprs: Collection[float]) -> dict[str, Any]:
    labels = np.repeat([1, 0], [len(members), len(nonmembers)])
    scores = np.concatenate([members, nonmembers])
    fpr, tpr, thresholds = roc_curve(labels, scores)
    precision, recall, _ = precision_recall_curve(labels, scores)
    # The curve's last point is a convention, which would give scores that all tie an area of 0.75.
    pr_auc = float(-np.trapezoid(np.append(precision[:-1], precision[-2]), recall))
    roc_auc, standard_error = roc.compute_auc_and_error(members, nonmembers)
    return {
        "metrics": {
            "roc_auc": roc_auc,
            "fpr": fpr.tolist(),
            "tpr": tpr.tolist(),
            # The limit of a stratified bootstrap, without resampling noise.
            "bootstrap_roc_auc_mean": roc_auc,
            "bootstrap_roc_auc_std": standard_error,
            "tpr_at_low_fpr": {str(max_fpr): roc.estimate_tpr(members, nonmembers, max_fpr).value for max_fpr in fprs},
            "thresholds": thresholds.tolist(),
        },
        "pr_metrics": {"pr_auc": pr_auc, "precision": precision.tolist(), "recall": recall.tolist()},
        "loss": 1 - pr_auc,
    }
