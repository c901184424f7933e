"""The corpus, fine-tuned models and audits that the benchmarks share. Finished work is reused."""

import argparse
import json
import os
from pathlib import Path

from tabulate import tabulate

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.report.tables import format_pass_counts
from mimir_dlm_plugin.results.findings import format_estimate
from mimir_dlm_plugin.training.saving import is_trained

SHARED_DIRECTORY = Path(os.environ.get("MIMIR_DLM_SHARED", "../shared"))
WORK_DIRECTORY = Path(os.environ.get("MIMIR_DLM_WORK", "benchmarks/work"))
BASE_MODEL = "distilbert/distilroberta-base"
SIDE_SIZE, MAX_LENGTH = 256, 96
# The trajectory paper's training settings. The SAMA paper's are the defaults of `finetune`.
HEAVY_TRAINING_OPTIONS = {
    "learning_rate": 1e-4,
    "epochs": 5,
    "schedule": "constant",
    "warmup_steps": 0,
    "loss_weight": "none",
    "weight_decay": 0.01,
}


def read_corpus(domain):
    """The file is shuffled, so the first SIDE_SIZE texts are random members and the next ones non-members."""
    with (SHARED_DIRECTORY / "corpus" / f"{domain}.jsonl").open(encoding="utf-8") as file:
        return [json.loads(line)["text"] for line in file]


def get_or_train_target(
    domain, name="light", base=BASE_MODEL, max_length=MAX_LENGTH, member_count=SIDE_SIZE, **training_options
):
    model_directory = WORK_DIRECTORY / "models" / f"{domain}-{name}"
    if not is_trained(model_directory):
        dlm.finetune(
            base, read_corpus(domain)[:member_count], model_directory, max_length=max_length, **training_options
        )
    return model_directory


def run_audit(name, target, domain, attacks, member_count=SIDE_SIZE, nonmember_count=SIDE_SIZE, **options):
    texts = read_corpus(domain)
    options = {
        "ref_model": BASE_MODEL,
        "max_length": MAX_LENGTH,
        "query_cache": str(WORK_DIRECTORY / "queries"),
    } | options
    texts_by_side = texts[:member_count], texts[SIDE_SIZE : SIDE_SIZE + nonmember_count]
    return dlm.audit(
        target, *texts_by_side, attacks=list(attacks), out=WORK_DIRECTORY / "runs" / name, **options
    ).summary()


def format_metrics(metrics):
    """Return the table cells for METRIC_COLUMNS."""
    return [
        format_estimate(metrics.auc),
        format_estimate(metrics.tpr[0.01], ".2f"),
        format_pass_counts(metrics.result.passes_per_text),
    ]


METRIC_COLUMNS = ["AUC", "TPR at 1% FPR", "Passes"]


def print_table(title, header, rows):
    print(f"\n### {title}\n\n{tabulate(rows, header, tablefmt='github', disable_numparse=True)}", flush=True)


def run_parts(description, parts):
    """Run the parts that the command line names, or all of them. `parts` maps each name to its function."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}")
    for name in parser.parse_args().parts or parts:
        parts[name]()
