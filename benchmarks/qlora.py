"""What it costs to audit a LoRA on a base that is rounded differently than in training, and which base is inferred."""

import shutil

import mimir_dlm_plugin as dlm
from benchmarks import common
from benchmarks.common import WORK_DIRECTORY, get_or_train_target, print_table, read_corpus, run_audit, run_parts
from mimir_dlm_plugin.metrics.roc import compute_paired_difference
from mimir_dlm_plugin.results.findings import format_estimate

SIDE_SIZE, MAX_LENGTH, DOMAIN = 150, 48, "wikipedia"
QUANTIZATIONS = ("none", "nf4_double")


def infer_quantization(target):
    """Audit a copy with no finetune.json, as another trainer would have saved it."""
    directory = WORK_DIRECTORY / "unrecorded" / target.name
    shutil.copytree(target, directory, ignore=shutil.ignore_patterns("finetune.json"), dirs_exist_ok=True)
    texts = read_corpus(DOMAIN)
    sides = texts[:24], texts[common.SIDE_SIZE :][:24]
    options = {"attacks": "loss", "max_length": MAX_LENGTH, "no_controls": True, "out": directory / "run"}
    return dlm.audit(directory, *sides, **options).target["quantization"] or "none"


def compare_bases(name, base_model, attacks, **training_options):
    rows = []
    for trained, other in (QUANTIZATIONS, QUANTIZATIONS[::-1]):
        target = get_or_train_target(
            DOMAIN, f"{name}-{trained}", base_model, MAX_LENGTH, SIDE_SIZE, quantization=trained, **training_options
        )
        options = {"ref_model": None, "max_length": MAX_LENGTH, "no_controls": True}
        matched, mismatched = (
            run_audit(
                f"{name}-{trained}-{base}", target, DOMAIN, attacks, SIDE_SIZE, SIDE_SIZE, quantization=base, **options
            )
            for base in (trained, other)
        )
        key = next(iter(matched.attacks))
        difference, _ = compute_paired_difference(mismatched.run.scores(key), matched.run.scores(key))
        estimates = matched.attacks[key].auc, mismatched.attacks[key].auc, difference
        rows.append([trained, *map(format_estimate, estimates), infer_quantization(target)])
    print_table(base_model, ["Trained on", "AUC on that base", "On the other", "Paired change", "Inferred"], rows)


def measure_causal():
    options = {"lora_rank": 16, "learning_rate": 3e-4, "epochs": 2}
    compare_bases("qlora-causal", "HuggingFaceTB/SmolLM2-135M-Instruct", ["rarity", "ref", "loss"], **options)


def measure_masked():
    options = {"lora_rank": 16, "learning_rate": 1e-3, "epochs": 6}
    compare_bases("qlora-masked", "distilbert/distilroberta-base", ["rarity:passes=2", "loss"], **options)


if __name__ == "__main__":
    run_parts(__doc__, {"causal": measure_causal, "masked": measure_masked})
