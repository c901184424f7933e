"""Checks on a real fine-tuned model: the error rates of `score`, and the effect of bfloat16 on scores."""

import numpy as np

import mimir_dlm_plugin as dlm
from benchmarks.common import (
    BASE_MODEL,
    MAX_LENGTH,
    SIDE_SIZE,
    WORK_DIRECTORY,
    get_or_train_target,
    print_table,
    read_corpus,
    run_audit,
    run_parts,
)
from benchmarks.precision import Float32Accumulation, print_precision_table
from mimir_dlm_plugin.metrics import conformal

DOMAIN = "pile_cc"


def report_calibration():
    """Score 50 members and 200 non-members, calibrated on 300 known non-members."""
    texts, member_count, candidate_nonmember_count = read_corpus(DOMAIN), 50, 200
    calibration_start = SIDE_SIZE + candidate_nonmember_count
    candidate_texts = texts[:member_count] + texts[SIDE_SIZE:calibration_start]
    calibration_texts = texts[calibration_start : calibration_start + 300]
    options = {"ref_model": BASE_MODEL, "max_length": MAX_LENGTH, "no_controls": True, "attacks": "rarity"}
    run = dlm.score(
        get_or_train_target(DOMAIN),
        candidate_texts,
        calibration_texts,
        out=WORK_DIRECTORY / "runs/calibration",
        **options,
    )
    scores, calibration_scores = run.scores("rarity")
    # A score does not depend on its text's set, so the non-members can be reassigned at random.
    nonmember_scores = np.concatenate([scores[member_count:], calibration_scores])
    rng, resampled_rates = np.random.default_rng(0), []
    for _ in range(2000):
        shuffled_scores = rng.permutation(nonmember_scores)
        candidate_scores = np.concatenate([scores[:member_count], shuffled_scores[:candidate_nonmember_count]])
        held_out_scores = shuffled_scores[candidate_nonmember_count:]
        p_values = conformal.compute_p_values(candidate_scores, held_out_scores)
        rates = _compute_rates(
            member_count,
            p_values,
            conformal.adjust_p_values(p_values) <= 0.05,
            conformal.estimate_member_fraction(candidate_scores, held_out_scores),
        )
        resampled_rates.append(list(rates.values()))
    run_calibration = run.summary().calibration["rarity"]
    observed_rates = _compute_rates(
        member_count, run_calibration.p_values, run_calibration.flagged, run_calibration.share
    )
    means = np.mean(resampled_rates, axis=0)
    rows = [
        [title, f"{observed_rates[title]:.3f}", f"{mean:.3f}"]
        for title, mean in zip(observed_rates, means, strict=True)
    ]
    print_table("Calibration", ["Rate", "This run", "Mean of 2,000 deals"], rows)


def _compute_rates(member_count, p_values, flagged, member_fraction):
    """The first `member_count` texts are members."""
    true_fraction = member_count / len(p_values)
    flagged_members, flagged_nonmembers = np.split(flagged, [member_count])
    return {
        "Non-members with p <= 0.01": np.mean(p_values[member_count:] <= 0.01),
        "Non-members with p <= 0.05": np.mean(p_values[member_count:] <= 0.05),
        "False discoveries at FDR 0.05": flagged_nonmembers.sum() / max(flagged.sum(), 1),
        "Members flagged": flagged_members.mean(),
        f"Share trained on (truly {true_fraction:.2f})": member_fraction.value,
        "Its 95% interval holds the truth": member_fraction.low <= true_fraction <= member_fraction.high,
    }


def report_precision():
    attacks, target = ["rarity", "rarity:imprint=false", "ref", "sama:steps=4"], get_or_train_target(DOMAIN)
    options = {"member_count": 96, "nonmember_count": 96, "no_controls": True}
    float32_summary = run_audit("float32", target, DOMAIN, attacks, **options)
    with Float32Accumulation():
        bfloat16_summary = run_audit("bfloat16", target, DOMAIN, attacks, dtype="bfloat16", **options)
    print_precision_table(float32_summary, bfloat16_summary)


if __name__ == "__main__":
    run_parts(__doc__, {"calibration": report_calibration, "precision": report_precision})
