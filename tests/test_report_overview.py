"""The first screen of a run's page: records at risk, plain words, advice and definitions."""

import re
from dataclasses import replace

import numpy as np
import pytest
from markupsafe import Markup
from sklearn.metrics import roc_curve
from support.report_runs import create_extraction, create_run
from support.scores import create_normal_quantiles

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.report.extraction import serialize_extraction_summary
from mimir_dlm_plugin.report.glossary import TERMS
from mimir_dlm_plugin.report.overview import build_overview
from mimir_dlm_plugin.report.page import render_run_page
from mimir_dlm_plugin.report.summary_file import serialize_summary
from mimir_dlm_plugin.report.tables import format_summary
from mimir_dlm_plugin.results.risk import find_records_at_risk

NULL_SCORES, LEAKING_SCORES = create_normal_quantiles(200), create_normal_quantiles(200, 2)


def get_advice_codes(run):
    return [advice.code for advice in build_overview(run.summary()).advice]


@pytest.mark.parametrize("nonmember_count", [30, 199, 200, 450])
def test_records_at_risk_are_those_above_the_threshold_of_scikit_learn(nonmember_count):
    rng = np.random.default_rng(nonmember_count)
    members, nonmembers = rng.normal(2.5, 1, 100).round(1), rng.normal(0, 1, nonmember_count).round(1)
    fpr, _, thresholds = roc_curve([1] * 100 + [0] * nonmember_count, [*members, *nonmembers], drop_intermediate=False)
    risk = find_records_at_risk(create_run(members, nonmembers).summary())
    assert risk.rows == np.flatnonzero(members >= thresholds[fpr <= 0.01].min()).tolist()


def test_count_by_chance_matches_a_simulation():
    rng = np.random.default_rng(0)
    counts = (rng.random((4000, 200)) > np.sort(rng.random((4000, 200)))[:, [-3]]).sum(axis=1)
    threshold = find_records_at_risk(create_run(LEAKING_SCORES).summary()).threshold_count
    assert threshold.expected_by_chance == pytest.approx(counts.mean(), abs=0.15)
    assert np.mean(counts > threshold.max_by_chance) <= 0.05 < np.mean(counts >= threshold.max_by_chance)


def test_copies_count_once_and_ids_cover_every_copy():
    members = [*20 * [5.0], *NULL_SCORES[:80]]
    ids = [*10 * ["a"], *7 * ["b"], "c", None, None, *80 * ["d"]]
    # Row 17 is a copy of row 0, and row 1 is also a non-member.
    summary = create_run(members, ids=ids, alike=[[0, 17], [1, 100]], date="2027-01-09").summary()
    content = serialize_summary(summary, [])
    assert content["date"] == "2027-01-09"
    assert content["at_risk"] | {"threshold": None} == {
        "records": 18,
        "audited_records": 98,
        "ids": 5,
        "audited_ids": 6,
        "rows": [0, *range(2, 17), 18, 19],
        "threshold": None,
    }
    assert (
        "The audit found 1, with 1 at risk"
        in {item["code"]: item["detail"] for item in content["advice"]}["deduplicate"]
    )


def create_run_with_differing_data():
    run = create_run(LEAKING_SCORES)
    run.controls["length"].scores = run.attacks["update"].scores
    return run


def create_run_without_reference():
    run = create_run(NULL_SCORES)
    run.attacks["update"].reference = None
    return run


@pytest.mark.parametrize(
    ("run", "kind", "count", "advice_code"),
    [
        (create_run(NULL_SCORES), "no leak found", 0, "repeat_audit"),
        (create_run(NULL_SCORES, side="unknown"), "no leak found", 0, "run_extraction"),
        (create_run(NULL_SCORES[::20]), "inconclusive", None, "add_texts"),
        (create_run_without_reference(), "inconclusive", None, "correct_setup"),
        (create_run([*NULL_SCORES, 30, 31]), "inconclusive", 2, "review_records"),
        (create_run_with_differing_data(), "data differ", None, "match_sets"),
        (create_run(np.minimum(LEAKING_SCORES, 1.5)), "leak", None, "train_with_dp"),
        (create_run([*NULL_SCORES[:100], *40 * [9]], side="unknown"), "leak", 40, "trace_source"),
        (create_extraction([]), "nothing extracted", 0, "run_audit"),
        (create_extraction([], is_audit=True), "inconclusive", None, "run_audit"),
        (create_extraction([], problems=["a problem."]), "inconclusive", None, "correct_setup"),
        (create_extraction([3, 4]), "leak", 2, "use_goldfish"),
    ],
)
def test_overview_claims_no_more_than_the_verdict(run, kind, count, advice_code):
    overview, codes = build_overview(run.summary()), get_advice_codes(run)
    is_clear, is_inconclusive = kind in ("no leak found", "nothing extracted"), kind in ("inconclusive", "data differ")
    assert (run.summary().verdict.kind, overview.risk.count) == (kind, count)
    assert advice_code in codes
    assert overview.finding.title.startswith("No") == overview.risk_statement.title.startswith("None") == is_clear
    assert ("no proof of privacy" in " ".join(overview.finding.sentences)) == is_clear
    assert overview.finding.title.startswith("Inconclusive") == ("withhold_approval" in codes) == is_inconclusive
    assert overview.finding.sentences


def test_leaking_canary_or_failed_gate_qualifies_a_clean_verdict():
    canaries = {"is_member": [True, False], "repetitions": [16, 16], "is_extracted": [True, False], "scores": {}}
    run = create_run(NULL_SCORES, canaries=canaries)
    overview = build_overview(run.summary())
    assert (run.summary().verdict.kind, overview.style) == ("no leak found", "inconclusive")
    assert "artificial records leaked" in overview.finding.title
    assert {"deduplicate", "use_goldfish"} <= set(get_advice_codes(run))
    assert build_overview(create_run(NULL_SCORES, fail_above="auc=0.51").summary()).style == "inconclusive"


@pytest.mark.parametrize(("loss_increase", "expected_code"), [(0.2, "stop_overfitting"), (-0.2, "compare_checkpoints")])
def test_advice_follows_the_held_out_loss(loss_increase, expected_code):
    losses = {"base": 3 + NULL_SCORES, "target": 3 + 1.1 * NULL_SCORES + loss_increase}
    run = create_run(LEAKING_SCORES, held_out_loss={key: [*200 * [None], *values] for key, values in losses.items()})
    assert get_advice_codes(run) == [
        "restrict_access",
        "review_records",
        expected_code,
        "train_with_dp",
        "run_extraction",
    ]


@pytest.mark.parametrize(("claimed_epsilon", "expected_code"), [(0.5, "check_dp"), (8, "lower_epsilon")])
def test_advice_follows_a_claim_of_differential_privacy(claimed_epsilon, expected_code):
    run = create_run(LEAKING_SCORES, fail_above="epsilon=9")
    run.target["privacy"] = {"epsilon": claimed_epsilon, "delta": 1e-5}
    assert set(get_advice_codes(run)) & {"check_dp", "lower_epsilon", "train_with_dp"} == {expected_code}


def test_page_of_a_clean_audit_starts_with_the_finding_of_its_extraction(tmp_path):
    create_run(NULL_SCORES).write(tmp_path / "audit")
    create_extraction([3]).write(tmp_path / "extracted")
    path = dlm.write_report([tmp_path / "audit", tmp_path / "extracted"], tmp_path / "both.html")
    assert "The model reproduces parts" in path.read_text().partition("<section")[0]


def test_extraction_counts_every_record_and_id_that_has_a_memorised_value():
    member_ids = {str(row): [f"id{row}"] for row in range(20)} | {"3": ["id3", "id4", "copy"]}
    run = create_extraction([3], value_indices=[*range(19), 3], member_ids=member_ids)
    at_risk = serialize_extraction_summary(run.summary(), [])["at_risk"]
    assert (at_risk["rows"], at_risk["ids"], at_risk["audited_ids"]) == ([3, 19], 4, 21)


def test_tie_that_makes_a_tpr_zero_is_explained():
    summary = create_run([*56 * [9], *NULL_SCORES[:44]], [*19 * [9], *NULL_SCORES[:81]]).summary()
    assert summary.attacks["update"].tpr[0.1].value == 0
    assert re.search("56% of members and 19% of non-members.*TPR is 0 at 10% FPR", format_summary(summary))
    assert "that tie" not in format_summary(create_run(NULL_SCORES - 9).summary())


@pytest.mark.parametrize(
    "run",
    [create_run(LEAKING_SCORES, fail_above="auc=0.6", ids=199 * ["a"] + ["<b>"]), create_extraction([3])],
    ids=["audit", "extraction"],
)
def test_each_term_is_defined_once_after_the_block_that_first_uses_it(run):
    page = render_run_page(replace(run, date="2027-01-09").summary()).partition("<body>")[2]
    blocks, defined_terms = re.split(r'<dl class="terms">(.*?)</dl>', page, flags=re.DOTALL), []
    for block, definitions in zip(blocks[::2], [*blocks[1::2], ""], strict=True):
        defined_terms += re.findall("<dt>(.*?)</dt>", definitions)
        text = Markup(block.replace("<", " <")).striptags()
        used_terms = {name for name, term in TERMS.items() if re.search(rf"(?i)\b({term.pattern})\b", text)}
        assert used_terms <= set(defined_terms)
    assert len(defined_terms) == len(set(defined_terms)) > 10
    assert "2027-01-09" in blocks[0]
    assert "<b>" not in page
