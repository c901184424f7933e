"""Verdicts on synthetic scores."""

import numpy as np
import pytest
from support.scores import create_normal_quantiles, create_result, create_summary

from mimir_dlm_plugin.report.tables import build_attack_rows, build_comparison_rows
from mimir_dlm_plugin.results.exposure import select_most_exposed
from mimir_dlm_plugin.results.schema import NO_LABELS, SHADOW_LABELS, TARGET_LABELS


def create_shifted_result(member_shift, knowledge=NO_LABELS):
    """Return 400 standard normal scores per side, with `member_shift` added to the members'."""
    return create_result(create_normal_quantiles(400, member_shift), create_normal_quantiles(400), knowledge)


def test_duplicates_do_not_increase_the_effective_sample_size():
    members, nonmembers = create_normal_quantiles(100, 0.15), create_normal_quantiles(100)
    repeated = create_result(np.repeat(members, 2), np.repeat(nonmembers, 2))
    with_duplicates = create_summary(200, [[index, index + 1] for index in range(0, 400, 2)], attack=repeated)
    expected = create_summary(100, attack=create_result(members, nonmembers))
    assert with_duplicates.attacks["attack"].auc == expected.attacks["attack"].auc
    assert with_duplicates.verdict.headline == expected.verdict.headline
    assert with_duplicates.verdict.kind == "inconclusive"


def test_duplicates_count_once_in_false_discovery_control():
    nonmember_scores = create_normal_quantiles(1000)
    summary = create_summary(
        140,
        [list(range(100, 140))],
        "unknown",
        attack=create_result([*create_normal_quantiles(100, -0.5), *[2.4] * 40], nonmember_scores),
    )
    assert not summary.calibration["attack"].flagged.any()
    summary = create_summary(
        103,
        [[100, 101, 102]],
        "unknown",
        attack=create_result([*create_normal_quantiles(90), *[9] * 13], nonmember_scores),
    )
    assert summary.calibration["attack"].flagged[90:].all()


def test_duplicates_change_no_p_value_flag_or_member_fraction():
    candidate_scores, nonmember_scores = np.array([*create_normal_quantiles(19), 9]), create_normal_quantiles(20)
    without_duplicates = create_summary(20, side="unknown", attack=create_result(candidate_scores, nonmember_scores))
    groups = np.arange(1200).reshape(40, 30).tolist()
    with_duplicates = create_summary(
        600, groups, "unknown", attack=create_result(np.repeat(candidate_scores, 30), np.repeat(nonmember_scores, 30))
    )
    calibration = with_duplicates.calibration["attack"]
    assert calibration.p_values.min() == 1 / 21
    assert calibration.p_values[::30].tolist() == without_duplicates.calibration["attack"].p_values.tolist()
    assert not calibration.flagged.any()
    assert calibration.share == without_duplicates.calibration["attack"].share
    assert any("With 20 non-members" in line for line in with_duplicates.verdict.details)


def test_nonmember_that_is_also_a_candidate_remains_in_the_calibration_set():
    summary = create_summary(1, [[0, 1, 2]], "unknown", attack=create_result([9], [9, 9, *create_normal_quantiles(8)]))
    assert summary.calibration["attack"].p_values.tolist() == [2 / 10]


@pytest.mark.parametrize("knowledge", [TARGET_LABELS, SHADOW_LABELS])
def test_verdict_is_inconclusive_if_every_attack_is_a_trained_classifier(knowledge):
    learned, fixed = create_shifted_result(0, knowledge), create_shifted_result(0)
    assert create_summary(400, learned=learned).verdict.kind == "inconclusive"
    assert create_summary(400, learned=learned, fixed=fixed).verdict.kind == "no leak found"


def test_out_of_fold_auc_below_chance_is_not_reported_as_swapped_sets():
    assert create_summary(400, attack=create_shifted_result(-0.3)).verdict.has_validity_problems
    learned, fixed = create_shifted_result(-0.3, TARGET_LABELS), create_shifted_result(0)
    assert not create_summary(400, learned=learned, fixed=fixed).verdict.has_validity_problems


def test_weak_positive_result_does_not_suppress_the_swapped_sets_warning():
    verdict = create_summary(
        400,
        weak=create_shifted_result(0.2),
        strong=create_shifted_result(-2),
    ).verdict
    assert verdict.has_validity_problems
    assert "swapped" in verdict.details[0]


def test_primary_attack_trained_on_target_labels_is_marked():
    summary = create_summary(
        400,
        fixed=create_shifted_result(0),
        learned=create_shifted_result(1, TARGET_LABELS),
    )
    assert [row[-1] for row in build_comparison_rows(summary)] == ["Knows (learned: target's labels)", "no labels"]
    assert "own labels" in summary.verdict.headline
    assert "own labels" in summary.verdict.details[0]


@pytest.mark.parametrize("side", ["member", "unknown"])
def test_single_memorised_record_is_reported_and_fails_the_gate(side):
    scores = create_result([*create_normal_quantiles(399), 16], create_normal_quantiles(400))
    summary = create_summary(400, side=side, fail_above="auc=0.6", attack=scores)
    assert summary.verdict.kind == "inconclusive"
    assert "row 399." in summary.verdict.headline
    assert not summary.gates[0].passed


def test_extreme_scores_are_outliers_only_if_members_outnumber_nonmembers():
    typical = create_normal_quantiles(395)
    for nonmember_count, expected in ((1, list(range(395, 400))), (4, [])):
        scores = create_result([*typical, 18, 19, 20, 21, 22], [*typical, *[25] * nonmember_count])
        assert create_summary(400, attack=scores).outliers == expected


def test_shift_of_all_members_has_no_outliers():
    scores = create_shifted_result(9)
    assert create_summary(400, attack=scores).outliers == []


def test_every_reported_statistic_counts_duplicates_once():
    members, nonmembers = create_normal_quantiles(400, 1), create_normal_quantiles(400)
    gates = "auc=0.9,tpr@1%=0.5"
    expected = create_summary(400, fail_above=gates, attack=create_result(members, nonmembers))
    repeated = create_result([*members, *[members[-1]] * 50], nonmembers)
    actual = create_summary(450, [list(range(399, 450))], fail_above=gates, attack=repeated)
    assert (actual.verdict.headline, actual.gates) == (expected.verdict.headline, expected.gates)
    assert build_attack_rows(actual) == build_attack_rows(expected)
    assert select_most_exposed(actual) == select_most_exposed(expected)
    assert "1, in 51 rows (row 399 has 51 copies)" in " ".join(actual.verdict.details)


def test_score_flags_members_that_only_one_attack_detects():
    rng = np.random.default_rng(0)
    attacks = {name: create_result(rng.normal(size=200), rng.normal(size=300)) for name in "abc"}
    attacks["d"] = create_result([*rng.normal(5, 1, 24), *rng.normal(size=176)], rng.normal(size=300))
    summary = create_summary(200, side="unknown", **attacks)
    assert summary.verdict.kind == "leak"
    assert summary.decision.flagged[:24].sum() >= summary.calibration["d"].flagged[:24].sum() - 2 >= 20


def create_weak_attacks(rng, candidate_count, nonmember_count):
    """Each has an AUC of about 0.55 and a heavy tail, as logit attacks do after a LoRA."""
    return {
        name: create_result(0.2 + rng.standard_t(4, candidate_count), rng.standard_t(4, nonmember_count))
        for name in "abcde"
    }


def test_score_keeps_the_power_of_a_strong_attack_among_weak_ones():
    rng = np.random.default_rng(0)
    strong = create_result(rng.normal(1.5, 1.5, 400), rng.normal(size=1000))
    summary = create_summary(400, side="unknown", strong=strong, **create_weak_attacks(rng, 400, 1000))
    assert summary.decision.flagged_count >= 0.9 * summary.calibration["strong"].flagged_count > 100


@pytest.mark.parametrize(("memorised_count", "memorised_score"), [(3, 12), (60, 5)])
def test_score_flags_memorised_texts_that_the_highest_auc_misses(memorised_count, memorised_score):
    rng = np.random.default_rng(0)
    candidates = [*rng.normal(memorised_score, 0.5, memorised_count), *rng.normal(size=400 - memorised_count)]
    attacks = {
        "broad": create_result(rng.normal(0.8, 1, 400), rng.normal(size=4000)),
        "narrow": create_result(candidates, rng.normal(size=4000)),
    }
    summary = create_summary(400, side="unknown", **attacks)
    assert summary.primary_attack.key == "broad"
    assert summary.decision.flagged[:memorised_count].all()


def test_score_holds_its_false_positive_rate_when_the_data_determine_the_weights():
    rng, p_values = np.random.default_rng(0), []
    for _ in range(200):
        # The first 50 candidates are members.
        attacks = {
            name: create_result([*rng.normal(shift, 1, 50), *rng.normal(size=50)], rng.normal(size=99))
            for name, shift in zip("abcd", (2, 2, 1, 0.5), strict=True)
        }
        p_values += create_summary(100, side="unknown", **attacks).decision.p_values[50:].tolist()
    assert np.mean(np.array(p_values) <= 0.05) == pytest.approx(0.05, abs=0.008)


@pytest.mark.parametrize(
    ("side", "candidate_count", "nonmember_count"), [("unknown", 5, 300), ("unknown", 20, 40), ("member", 100, 100)]
)
def test_null_error_rates_hold_over_attacks_and_windows(side, candidate_count, nonmember_count):
    rng, verdict_kinds, p_values = np.random.default_rng(0), [], []
    for _ in range(300):
        columns = [
            rng.normal(size=candidate_count + nonmember_count),
            *rng.standard_t(5, (3, candidate_count + nonmember_count)),
        ]
        attacks = {name: create_result(column, []) for name, column in zip("ab", columns, strict=False)}
        attacks["a"].window_scores = {"first8": columns[2].tolist(), "first12": columns[3].tolist()}
        summary = create_summary(candidate_count, side=side, **attacks)
        verdict_kinds.append(summary.verdict.kind)
        p_values += summary.decision.p_values.tolist() if summary.decision else [1]
    assert verdict_kinds.count("leak") <= 15
    assert np.mean(np.array(p_values) <= 0.05) < 0.06


@pytest.mark.parametrize(
    ("side", "gate", "passed"),
    [
        ("member", "auc=0.6", True),
        ("member", "auc=0.52", False),
        ("member", "auc_low=0.5", True),
        ("member", "tpr@1%=0.05", True),
        ("member", "tpr@0.1%=0.05", False),
        ("member", "tpr@0%=0.001", False),
        ("member", "epsilon=1", True),
        ("member", "epsilon=8", False),
        ("unknown", "auc=0.6", True),
        ("unknown", "flagged=0", False),
        ("unknown", "flagged=30", True),
        ("unknown", "flagged=400", False),
        ("unknown", "share=0.2", True),
        ("unknown", "share=0.01", False),
    ],
)
def test_gate_passes_only_if_the_run_could_have_exceeded_it(side, gate, passed):
    scores = create_shifted_result(0)
    (result,) = create_summary(400, side=side, fail_above=gate, attack=scores).gates
    assert result.value <= result.limit
    assert result.passed == passed
