"""Verdicts and gates of end-to-end runs on trained models."""

import csv
import shutil

import numpy as np
import pytest
from support.model_factory import (
    create_sentences,
    edit_config,
    write_jsonl,
)

import mimir_dlm_plugin as dlm


def compute_verdict(masked_fixture, attacks="ref", **changes):
    return masked_fixture.audit(attacks, **{"no_controls": False} | changes).summary().verdict


def test_verdict_is_data_differ_when_a_control_is_significant(masked_fixture):
    shuffled = [" ".join(np.random.default_rng(0).permutation(text.split())) for text in masked_fixture.nonmembers]
    for nonmembers, control in (
        (shuffled, "loss on base"),
        ([f"{text} w1 w1 w1 w1" for text in masked_fixture.nonmembers], "bag of words"),
    ):
        verdict = compute_verdict(masked_fixture, nonmembers=nonmembers)
        assert verdict.kind == "data differ"
        assert control in verdict.headline
        assert "does not prove a leak" in verdict.headline


def test_verdict_is_no_leak_found_only_if_the_run_could_detect_a_leak(masked_fixture, tmp_path):
    null_options = {
        "members": create_sentences(400, 10),
        "nonmembers": create_sentences(400, 11),
        "query_cache": tmp_path,
    }
    assert compute_verdict(masked_fixture, ["update:passes=2", "ref"], **null_options).kind == "no leak found"
    for changes, message in [
        (null_options, "Add --attack update"),
        (null_options | {"ref_model": masked_fixture.target}, "own weights"),
        (null_options | {"attacks": "loss"}, "no reference"),
        (null_options | {"attacks": "bow"}, "no attack queried"),
        ({"members": null_options["members"][:12], "attacks": "update:passes=2"}, "more texts"),
        ({"members": masked_fixture.nonmembers, "nonmembers": masked_fixture.members}, "swapped"),
        ({"nonmembers": masked_fixture.members}, "in both sets"),
    ]:
        verdict = compute_verdict(masked_fixture, no_controls=True, **changes)
        assert verdict.kind == "inconclusive"
        assert message in verdict.headline


def test_copy_of_the_target_as_reference_fails_the_gate(masked_fixture, tmp_path, run_cli):
    edit_config(shutil.copytree(masked_fixture.target, tmp_path / "copy"), use_cache=False)
    arguments = [
        argument if argument != masked_fixture.reference else tmp_path / "copy"
        for argument in masked_fixture.build_arguments(tmp_path / "out")
    ]
    assert "own weights" in run_cli("run", *arguments, "--attack=ref", "--no_controls", "--fail_above=0.9", status=3)


@pytest.mark.parametrize(("target_attribute", "message"), [("reference", "swapped"), ("target", "own weights")])
def test_fine_tuned_reference_gives_inconclusive_rather_than_data_differ(
    target_attribute, message, masked_fixture, tmp_path, run_cli
):
    arguments = [
        "--base_model",
        getattr(masked_fixture, target_attribute),
        "--ref_model",
        masked_fixture.target,
        *masked_fixture.build_arguments(tmp_path)[4:],
    ]
    output = " ".join(run_cli("run", *arguments, "--attack=rarity", "--fail_above=0.7", status=3).split())
    assert "Inconclusive" in output
    assert message in output


def test_duplicates_and_overlaps_are_reported(masked_fixture):
    members = [*masked_fixture.members, masked_fixture.members[2], masked_fixture.nonmembers[4]]
    details = " ".join(compute_verdict(masked_fixture, members=members).details)
    assert "in both sets: 1 (the first: member row 26, nonmember row 5)" in details
    assert "Repeated records among the members: 1, in 2 rows (row 3 has 2 copies)" in details


def test_fail_above_sets_the_exit_status(masked_fixture, tmp_path, run_cli):
    arguments = [
        "run",
        *masked_fixture.build_arguments(tmp_path),
        "--attack=ref",
        "--attack=update:passes=2",
        "--fail_above",
    ]
    assert "auc is 0.9" in run_cli(*arguments, "auc=0.7", status=3)
    run_cli(*arguments, "tpr@10%=0.2", status=3)
    run_cli(*arguments, "auc_low=0.99")


def test_score_flags_members_and_is_invariant_to_which_set_contains_a_text(masked_fixture, tmp_path, run_cli):
    unseen_texts, calibration_texts = create_sentences(100, 20), create_sentences(300, 21)
    candidate_file = write_jsonl(tmp_path / "candidates.jsonl", masked_fixture.members + unseen_texts)
    calibration_file = write_jsonl(tmp_path / "nonmembers.jsonl", calibration_texts)
    arguments = ["score", "--base_model", masked_fixture.target, "--ref_model", masked_fixture.reference]
    arguments += ["--texts", candidate_file, "--nonmembers", calibration_file]
    assert "trained on some" in run_cli(
        *arguments, "--out", tmp_path / "out", "--fdr", 0.3, "--fail_above", "flagged=0", status=3
    )
    rows = list(csv.DictReader((tmp_path / "out/scores.csv").read_text().splitlines()))
    p_values = np.array([float(row["p_value"]) for row in rows])
    assert len(rows) == 124
    assert np.median(p_values[:24]) < 0.15
    assert 0.4 < p_values[24:].mean() < 0.6
    repartitioned_run = dlm.score(
        masked_fixture.target,
        masked_fixture.members + calibration_texts[:100],
        calibration_texts[100:] + unseen_texts,
        ref_model=masked_fixture.reference,
        attacks="rarity",
        no_controls=True,
    )
    np.testing.assert_allclose(
        repartitioned_run.scores("rarity")[1][200:], [float(row["rarity"]) for row in rows[24:]], atol=1e-3
    )
    assert "classifier=DIR" in run_cli(*arguments, "--out", tmp_path / "other", "--attack", "trajectory", status=2)


def test_epsilon_is_reported_only_for_a_recorded_random_split(causal_fixture, tmp_path, run_cli):
    pool, split_directory = write_jsonl(tmp_path / "pool.jsonl", create_sentences(80, 30)), tmp_path / "split"
    arguments = ["finetune", "--base_model", causal_fixture.reference, "--members", pool, "--out", tmp_path / "model"]
    assert "outside --out" in run_cli(*arguments, "--random_split", tmp_path / "model/split", status=2)
    run_cli(*arguments, "--random_split", split_directory, "--epochs", 20, "--learning_rate", 3e-3)
    assert "never overwritten" in run_cli(*arguments, status=2)
    options = {"base_model": tmp_path / "model", "members": split_directory / "members.jsonl"}
    assert (
        1
        < causal_fixture.audit("ref", **options, nonmembers=split_directory / "nonmembers.jsonl").summary().epsilon
        < 3
    )
    assert causal_fixture.audit("ref", **options).summary().epsilon is None
