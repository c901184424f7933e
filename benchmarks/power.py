"""The AUC of each attack. rarity was developed on wikipedia, hackernews and github, and is reported on the rest."""

import functools
import itertools

import numpy as np

from benchmarks.common import (
    METRIC_COLUMNS,
    SHARED_DIRECTORY,
    format_metrics,
    get_or_train_target,
    print_table,
    run_audit,
    run_parts,
)
from mimir_dlm_plugin.results.findings import format_estimate
from mimir_dlm_plugin.runs.specs import parse_spec

HELD_OUT_DOMAINS = ("pile_cc", "uspto", "pubmed")
DOMAIN = HELD_OUT_DOMAINS[0]
RARITY_ATTACKS = ("rarity", "rarity:passes=1", "rarity:imprint=false", "rarity:imprint=false,passes=1")
# These share their forward passes, so they belong in one run.
COVERING_ATTACKS = ("loss", "zlib", "ref", "min_k", "min_k++", "wbc", "ez", "ht", "informia", "lowercase", "jump")
MODERNBERT = "answerdotai/ModernBERT-base"


def get_result_key(attack):
    return parse_spec(attack).key


def create_size_options(text_count):
    return {"member_count": text_count, "nonmember_count": text_count}


def report_first_audit():
    summary = run_audit("wikipedia", get_or_train_target("wikipedia"), "wikipedia", ["ref", "sama", "loss"])
    rows = [[name, *format_metrics(metrics)] for name, metrics in (summary.attacks | summary.controls).items()]
    print_table("wikipedia", ["Attack or control", *METRIC_COLUMNS], rows)


def compare_with_sama(domain):
    summary = run_audit(domain, get_or_train_target(domain), domain, [*RARITY_ATTACKS, "sama"], no_controls=True)
    return {attack: summary.attacks[get_result_key(attack)] for attack in (*RARITY_ATTACKS, "sama")}


def report_held_out_domain(domain):
    rows = [[f"`{attack}`", *format_metrics(metrics)] for attack, metrics in compare_with_sama(domain).items()]
    print_table(domain, ["Attack", *METRIC_COLUMNS], rows)


def report_held_out_means():
    metrics_by_domain, rows = list(map(compare_with_sama, HELD_OUT_DOMAINS)), []
    for attack in metrics_by_domain[0]:
        error, tpr = np.mean(
            [
                (1 - metrics_by_attack[attack].auc.value, metrics_by_attack[attack].tpr[0.01].value)
                for metrics_by_attack in metrics_by_domain
            ],
            axis=0,
        )
        rows.append([f"`{attack}`", f"{error:.3f}", f"{tpr:.2f}"])
    print_table("Means over the held-out domains", ["Attack", "1 - AUC", "TPR at 1% FPR"], rows)


def report_catalogue():
    dc_pdd_attack = f"dc_pdd:frequencies={SHARED_DIRECTORY / 'corpus/wikipedia.jsonl'}"
    attacks = [
        *COVERING_ATTACKS,
        *RARITY_ATTACKS,
        "sama",
        "bow",
        "secmi",
        "pia",
        "its",
        "recall",
        "con_recall",
        dc_pdd_attack,
    ]
    attacks += ["gradnorm", "qskew", "sama:repeats=4", "ne"]
    summary = run_audit(DOMAIN, get_or_train_target(DOMAIN), DOMAIN, attacks)
    name_by_key = {get_result_key(attack): attack for attack in attacks} | {
        get_result_key(dc_pdd_attack): "dc_pdd",
        "ref-distilroberta-base": "ref",
    }
    ranked_metrics = sorted(
        (metrics for metrics in summary.attacks.values() if metrics.key in name_by_key),
        key=lambda metrics: -metrics.auc.value,
    )
    rows = [
        [f"`{name_by_key[metrics.key]}`", *format_metrics(metrics), metrics.result.knowledge]
        for metrics in ranked_metrics
    ]
    print_table(f"The catalogue on {DOMAIN}", ["Attack", *METRIC_COLUMNS, "Knows"], rows)


def report_variations():
    """In the variations that audit fewer texts, rarity also estimates token frequencies from fewer texts."""
    small_sides = create_size_options(48)
    variation_by_title = {
        "One member in ten (28 + 256)": ("tenth", "light", {}, {"member_count": 28}),
        "A handful (8 + 8)": ("handful", "light", {}, create_size_options(8)),
        "LoRA, rank 32, lr 5e-4 (96 + 96)": (
            "lora",
            "lora",
            {"lora_rank": 32, "learning_rate": 5e-4},
            create_size_options(96),
        ),
        "Whole texts (48 + 48)": ("whole", "whole", {"max_length": 512}, small_sides | {"max_length": 512}),
        "ModernBERT-base (48 + 48)": (
            "modern",
            "modern",
            {"base": MODERNBERT},
            small_sides | {"ref_model": MODERNBERT},
        ),
    }
    attacks, rows = ["rarity", "rarity:passes=1", "rarity:imprint=false", "sama"], []
    for title, (run_name, model_name, training_options, options) in variation_by_title.items():
        summary = run_audit(
            f"{DOMAIN}-{run_name}",
            get_or_train_target(DOMAIN, model_name, **training_options),
            DOMAIN,
            attacks,
            no_controls=True,
            **options,
        )
        aucs = [format_estimate(summary.attacks[get_result_key(attack)].auc) for attack in attacks]
        rows.append([title, *aucs, format_estimate(summary.compare("rarity", "sama")[0])])
    print_table(f"One change at a time, on {DOMAIN}: AUC", ["Change", *attacks, "rarity - sama"], rows)


def report_causal_model():
    base = "distilbert/distilgpt2"
    attacks = ["rarity", "rarity:imprint=false", "ref", "ez", "wbc", "loss"]
    summary = run_audit(
        f"{DOMAIN}-causal", get_or_train_target(DOMAIN, "causal", base, epochs=1), DOMAIN, attacks, ref_model=base
    )
    print_table(
        f"distilgpt2, one epoch on {DOMAIN}",
        ["Attack", *METRIC_COLUMNS],
        [[name, *format_metrics(metrics)] for name, metrics in summary.attacks.items()],
    )


def report_sama_ablation():
    steps = {
        "Loss at 15% masks": "sama:density=0.15,reference=false,weights=equal",
        "+ reference": "sama:density=0.15,vote=false,weights=equal",
        "+ progressive masks": "sama:vote=false,weights=equal",
        "+ vote": "sama:weights=equal",
        "+ 1/t weights": "sama",
    }
    summary = run_audit(DOMAIN, get_or_train_target(DOMAIN), DOMAIN, steps.values(), no_controls=True)
    keys = list(map(get_result_key, steps.values()))
    gains = ["", *(format_estimate(summary.compare(after, before)[0]) for before, after in itertools.pairwise(keys))]
    rows = [
        [step, format_estimate(summary.attacks[result_key].auc), gain]
        for step, result_key, gain in zip(steps, keys, gains, strict=True)
    ]
    print_table(f"SAMA's ablation on {DOMAIN}", ["Step", "AUC", "Gain"], rows)


if __name__ == "__main__":
    parts = {
        "first_job": report_first_audit,
        **{domain: functools.partial(report_held_out_domain, domain) for domain in HELD_OUT_DOMAINS},
        "means": report_held_out_means,
        "variations": report_variations,
        "causal": report_causal_model,
        "catalogue": report_catalogue,
        "ablation": report_sama_ablation,
    }
    run_parts(__doc__, parts)
