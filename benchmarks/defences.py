"""Leakage against held-out loss under each defence of `finetune`."""

from unittest import mock

import numpy as np
lazy from matplotlib.figure import Figure

import mimir_dlm_plugin as dlm
from benchmarks.common import BASE_MODEL, WORK_DIRECTORY, print_table, run_parts
from benchmarks.extraction import create_records
from benchmarks.update import read_texts
from mimir_dlm_plugin.results.findings import format_estimate
from mimir_dlm_plugin.training import trainer
from mimir_dlm_plugin.training.privacy import plan_privacy
from mimir_dlm_plugin.training.saving import is_trained

DIRECTORY = WORK_DIRECTORY / "defences"
TEXT_COUNT, VALIDATION_COUNT, MAX_LENGTH = 400, 64, 32
SECRET_COUNT, SECRET_COPIES = 6, 16
ATTACKS = ("update:passes=8", "rarity")
FULL = {"learning_rate": 1.5e-4, "batch_size": 8, "epochs": 5, "loss_weight": "none", "max_length": MAX_LENGTH}
LORA = FULL | {"learning_rate": 1e-3, "lora_rank": 16}
PRIVATE_LORA = LORA | {"learning_rate": 2e-3, "batch_size": 60}
BROKEN = "DP-LoRA, epsilon 1, noise removed"


def list_recipes():
    validation = read_texts("mixed", "filler")[-VALIDATION_COUNT:]
    return {
        BROKEN: PRIVATE_LORA | {"dp_epsilon": 1},
        "No defence": FULL,
        "Deduplication": FULL | {"deduplicate": True},
        "Early stopping": FULL | {"validation": validation},
        "Goldfish, k = 4": FULL | {"goldfish": 4},
        "LoRA": LORA,
        "DP-LoRA, epsilon 8": PRIVATE_LORA | {"dp_epsilon": 8},
        "DP-LoRA, epsilon 1": PRIVATE_LORA | {"dp_epsilon": 1},
    }


def split_texts():
    """Each text is a member with probability 1/2, as the bound on epsilon requires."""
    texts = np.array(read_texts("mixed", "filler")[:TEXT_COUNT], dtype=object)
    is_member = np.random.default_rng(0).random(TEXT_COUNT) < 0.5
    return texts[is_member].tolist(), texts[~is_member].tolist()


def get_or_train_model(name):
    directory = DIRECTORY / "models" / "-".join(name.lower().replace(",", "").replace("=", "").split())
    if not is_trained(directory):

        def plan_noise(*arguments):
            plan = plan_privacy(*arguments)
            return plan | {"noise_multiplier": 0} if name == BROKEN else plan

        texts = split_texts()[0] + create_records(SECRET_COUNT, seed=0) * SECRET_COPIES
        with mock.patch.object(trainer, "plan_privacy", plan_noise):
            dlm.finetune(BASE_MODEL, texts, directory, **list_recipes()[name])
    return directory


def train_models():
    for name in list_recipes():
        get_or_train_model(name)


def audit_model(name):
    """Return the audit's summary, and whether each secret span is recovered by the target and not by the reference."""
    target = get_or_train_model(name)
    options = {"ref_model": BASE_MODEL, "query_cache": str(DIRECTORY / "queries")}
    run = dlm.audit(
        target,
        *split_texts(),
        attacks=ATTACKS,
        out=DIRECTORY / "audits" / target.name,
        random_assignment=True,
        no_controls=True,
        **options,
    )
    spans = (
        dlm.extract(
            target,
            create_records(SECRET_COUNT, seed=0),
            out=DIRECTORY / "extractions" / target.name,
            context="both",
            window_length=6,
            windows_per_text=2,
            method="sampling:orders=1,steps=1",
            **options,
        )
        .summary()
        .columns
    )
    return run.summary(), spans["target_recovered"] > spans["reference_recovered"]


def get_strongest_attack(summary):
    return max(summary.tested_attacks, key=lambda metrics: metrics.auc.value)


def report_defences():
    summaries, rows = {}, []
    for name in list_recipes():
        summary, is_extracted = audit_model(name)
        summaries[name], strongest = summary, get_strongest_attack(summary)
        losses = [format_estimate(loss, ".2f") for loss in summary.held_out_loss.values()]
        extracted = f"{is_extracted.sum()} of {len(is_extracted)}"
        rows.append([name, *losses, format_estimate(strongest.auc), strongest.key, extracted, f"{summary.epsilon:.2f}"])
        header = ["Training", "Held-out loss", "The reference's", "AUC", "Attack", "Extracted", "Epsilon, at least"]
        print_table("Privacy and utility", header, rows)
    plot_defences(summaries)


def plot_defences(summaries):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for (name, summary), marker in zip(summaries.items(), "Xos^vDP*", strict=True):
        auc, loss = get_strongest_attack(summary).auc, summary.held_out_loss["target"].value
        axes.errorbar(loss, auc.value, [[auc.value - auc.low], [auc.high - auc.value]], fmt=marker, label=name)
    axes.axhline(0.5, color="grey", linestyle=":", label="Chance")
    axes.axvline(list(summary.held_out_loss.values())[-1].value, color="grey", linestyle="--", label="Base model")
    axes.set(xlabel="Held-out loss (nats per token)", ylabel="AUC of the strongest attack")
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(DIRECTORY / "defences.svg", metadata={"Date": None})


if __name__ == "__main__":
    run_parts(__doc__, {"train": train_models, "report": report_defences})
