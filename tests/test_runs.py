"""The files and output of a run, and its cost estimate."""

import csv
import hashlib
import json
import sys
from importlib import metadata

import numpy as np
import pytest
from support.processes import run_process

from mimir_dlm_plugin.runs.specs import parse_spec


def test_default_run_detects_the_leak_and_writes_no_input_text(masked_fixture, tmp_path, run_cli):
    output = run_cli("run", *masked_fixture.build_arguments(tmp_path))
    assert "The model leaks" in output
    assert "16 + 16" in output
    assert "1% needs 299" in output
    keys = ["update", "rarity", "loss", "ref-base", "sama"]
    common_filenames = {
        ".lock",
        "summary.json",
        "run.json",
        "scores.csv",
        "report.html",
        "queries",
        "roc_curves.png",
        "roc_curves_low_fpr.png",
    }
    assert {path.name for path in tmp_path.iterdir()} == common_filenames | {f"{key}_results.json" for key in keys}
    rows = list(csv.DictReader((tmp_path / "scores.csv").read_text().splitlines()))
    assert list(rows[0]) == ["side", "row", "sha256", *keys]
    assert len(rows) == 48
    assert rows[0]["sha256"] == hashlib.sha256(masked_fixture.members[0].encode()).hexdigest()
    result, run_record = (json.loads((tmp_path / name).read_text()) for name in ("sama_results.json", "run.json"))
    assert result["predictions"]["member"] == [-float(row["sama"]) for row in rows[:24]]
    assert result["metrics"]["roc_auc"] > 0.8
    assert run_record["texts_per_process"] == [48]
    assert run_record["attacks"]["sama"]["options"]["num_subsets"] == 128
    all_file_contents = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert not any(text[:20].encode() in all_file_contents for text in masked_fixture.members)
    assert all(path.stat().st_mode & 0o077 == 0 for path in [tmp_path / "queries", *(tmp_path / "queries").rglob("*")])


def test_ref_attack_accepts_a_reference_with_a_different_objective(masked_fixture, causal_fixture):
    target_scores = masked_fixture.audit("loss").attacks["loss"].values
    reference_scores = causal_fixture.audit("loss", base_model=causal_fixture.reference).attacks["loss"].values
    run = masked_fixture.audit("ref", ref_model=causal_fixture.reference)
    np.testing.assert_allclose(run.attacks["ref-base"].values, target_scores - reference_scores, atol=1e-4)


def test_dry_run_estimates_the_pass_count_without_loading_or_writing(
    masked_fixture, tmp_path, run_cli, request, monkeypatch
):
    attacks = ["sama", "ref", "jump", "its"]
    actual_pass_count = masked_fixture.audit(attacks).passes_run
    request.getfixturevalue("forbid_weight_loading")
    monkeypatch.delattr("mimir_dlm_plugin.models.loader.hash_files")
    output = run_cli(
        "run", *masked_fixture.build_arguments(tmp_path / "out"), *(f"--attack={name}" for name in attacks), "--dry_run"
    )
    assert int(output.split("About ")[1].split()[0].replace(",", "")) == pytest.approx(actual_pass_count, rel=0.03)
    assert not (tmp_path / "out").exists()


def test_list_command_imports_no_heavy_dependency():
    code = "import sys; from mimir_dlm_plugin.cli import main; main(['list']); print(*sys.modules)"
    output = run_process(sys.executable, "-c", code)
    assert "subset_size=10" in output
    assert "llada2" in output
    imported_modules = set(output.splitlines()[-1].split())
    assert not {"torch", "transformers", "scipy", "sklearn", "matplotlib", "datasets"} & imported_modules


def test_attack_keys_are_valid_filenames_and_distinguish_options():
    assert parse_spec("sama: subset_size=8, steps=04").key == "sama_steps-4_subset_size-8"
    assert len({parse_spec(f"dc_pdd:frequencies={directory}/x,y.txt").key for directory in ("a/b", "a_b")}) == 2
    assert "/" not in parse_spec("dc_pdd:frequencies=../x.txt").key


def test_package_without_metadata_is_omitted_from_versions(masked_fixture, monkeypatch):
    monkeypatch.setattr("mimir_dlm_plugin.runs.audit._VERSIONED_PACKAGES", ("numpy", "installed-under-another-name"))
    assert masked_fixture.audit("loss").versions == {"numpy": metadata.version("numpy")}
