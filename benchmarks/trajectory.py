"""The trajectory paper's comparisons, with its training settings. Shadow models train on no audited domain."""

import mimir_dlm_plugin as dlm
from benchmarks.common import (
    BASE_MODEL,
    HEAVY_TRAINING_OPTIONS,
    MAX_LENGTH,
    WORK_DIRECTORY,
    format_metrics,
    get_or_train_target,
    print_table,
    read_corpus,
    run_audit,
    run_parts,
)
from mimir_dlm_plugin.metrics.roc import Estimate
from mimir_dlm_plugin.results.findings import format_estimate
from mimir_dlm_plugin.runs.specs import parse_spec

DOMAINS = ("pile_cc", "pubmed")
MEMBER_COUNT = 100
POOL_DOMAINS = ("wikipedia", "hackernews", "uspto", "github")
FEATURE_SETS = ("46", "30", "8", "attention")
SHADOW_DIRECTORY = WORK_DIRECTORY / "shadows"
SAMA_AT_PAPER_BUDGET = "sama:variant=released,steps=4,subset_size=8"


def format_shadow_attack(features):
    return f"trajectory:features={features},classifier={SHADOW_DIRECTORY}"


ATTACKS = {
    "Trajectory, XGBoost": "trajectory",
    **{
        f"Trajectory, {classifier_type}": f"trajectory:classifier={classifier_type},importance=false"
        for classifier_type in ("mlp", "lightgbm", "logistic")
    },
    "Trajectory, 8 features": "trajectory:features=8",
    **{f"Shadow, {features}": format_shadow_attack(features) for features in FEATURE_SETS},
    "SAMA at the paper's budget": SAMA_AT_PAPER_BUDGET,
    "SAMA, as many passes in all as 8 features": "sama",
    "SAMA, as many passes of the target": "sama:repeats=2",
    "rarity, one pass": "rarity:passes=1",
}
CLAIMS = {
    "Trajectory - SAMA at the paper's budget (+0.062)": ("trajectory", SAMA_AT_PAPER_BUDGET),
    "Trajectory - SAMA at equal target passes": ("trajectory", "sama:repeats=2"),
    "8 features - SAMA at equal passes in all": ("trajectory:features=8", "sama"),
    "Target's labels - shadow labels (+0.020)": ("trajectory", format_shadow_attack("46")),
    "46 - 8 features, shadow labels (+0.015)": (format_shadow_attack("46"), format_shadow_attack("8")),
    "46 - 8 features, target's labels": ("trajectory", "trajectory:features=8"),
}


def train_shadow_models():
    """Each shadow model trains on half of the pool, which is about as many texts as a target trains on."""
    pool = [text for domain in POOL_DOMAINS for text in read_corpus(domain)[: 2 * MEMBER_COUNT // len(POOL_DOMAINS)]]
    attacks = [f"trajectory:features={features}" for features in FEATURE_SETS]
    dlm.shadow(BASE_MODEL, pool, SHADOW_DIRECTORY, attacks=attacks, max_length=MAX_LENGTH, **HEAVY_TRAINING_OPTIONS)


def audit_domain(domain, attacks):
    target = get_or_train_target(domain, "heavy", member_count=MEMBER_COUNT, **HEAVY_TRAINING_OPTIONS)
    return run_audit(f"{domain}-heavy", target, domain, attacks, MEMBER_COUNT, MEMBER_COUNT, no_controls=True)


def report_claims():
    summaries = [audit_domain(domain, ATTACKS.values()) for domain in DOMAINS]
    rows = []
    for title, attack in ATTACKS.items():
        metrics_by_domain = [summary.attacks[parse_spec(attack).key] for summary in summaries]
        rows.append(
            [
                title,
                metrics_by_domain[0].result.knowledge,
                format_metrics(metrics_by_domain[0])[2],
                *(format_estimate(metrics.auc) for metrics in metrics_by_domain),
            ]
        )
    print_table("AUC", ["Attack", "Knows", "Passes", *DOMAINS], rows)
    rows = [
        [
            title,
            *(
                format_estimate(summary.compare(*(parse_spec(attack).key for attack in pair))[0])
                for summary in summaries
            ),
        ]
        for title, pair in CLAIMS.items()
    ]
    print_table("Paired differences in AUC (published)", ["Difference", *DOMAINS], rows)
    importances = [summary.attacks["trajectory"].result.importance for summary in summaries]
    print_table(
        "AUC lost without a group",
        ["Group", *DOMAINS],
        [
            [group, *(format_estimate(Estimate(*importance[group])) for importance in importances)]
            for group in importances[0]
        ],
    )


if __name__ == "__main__":
    run_parts(__doc__, {"shadows": train_shadow_models, "claims": report_claims})
