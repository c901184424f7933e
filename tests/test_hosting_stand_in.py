"""Hosted runs against tests/support/mimir_stand_in, which need no checkout of MIMIR."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.assertions import assert_same_scores
from support.model_factory import build_checkpoint, create_sentences, write_jsonl

import mimir_dlm_plugin as dlm

RUN_PY = Path(__file__).parent / "support/mimir_stand_in/run.py"
# The sizes differ, so a run that truncates one side to the other has too few scores.
MEMBERS, NONMEMBERS = create_sentences(8, seed=1), create_sentences(6, seed=2)
MIMIR_FILENAMES = {"config.json", "raw_data.json", "raw_data_lens.json", "roc_curves.png", "roc_curves_low_fpr.png"}
OUTPUT_DIRECTORY = Path("results/trial/tuned/tiny_set")

pytestmark = pytest.mark.usefixtures("isolate_checkout")


def create_experiment(family, **changes):
    """Write two models, both text sets and a MIMIR config into the working directory. Return the config's path."""
    for seed, name in enumerate(("base", "tuned")):
        build_checkpoint(family, Path(name), seed)
    config = {
        "experiment_name": "trial",
        "base_model": "tuned",
        "dataset_member": "the_pile",
        "dataset_nonmember": "the_pile",
        "presampled_dataset_member": str(write_jsonl(Path("members.jsonl"), MEMBERS)),
        "presampled_dataset_nonmember": str(write_jsonl(Path("nonmembers.jsonl"), NONMEMBERS)),
        "specific_source": "Tiny-Set",
        "min_words": 1,
        "load_from_hf": False,
        "blackbox_attacks": ["loss", "ref"],
        "ref_config": {"models": ["base"]},
    }
    Path("config.json").write_text(json.dumps(config | changes))
    return "config.json"


def assert_mimir_files_match(run):
    assert {path.name for path in OUTPUT_DIRECTORY.iterdir()} >= MIMIR_FILENAMES
    for key in run.attacks:
        predictions = json.loads((OUTPUT_DIRECTORY / f"{key}_results.json").read_text())["predictions"]
        member_scores, nonmember_scores = run.scores(key)
        assert predictions == {"member": (-member_scores).tolist(), "nonmember": (-nonmember_scores).tolist()}


def test_hosted_masked_model_has_the_scores_of_audit_on_the_texts_that_the_checkout_loads(run_cli):
    output = run_cli(RUN_PY, "--config", create_experiment("llada", skipped_row_count=1), "--attack", "sama")
    run = dlm.load_run(OUTPUT_DIRECTORY)
    expected = dlm.audit("tuned", MEMBERS[1:], NONMEMBERS[1:], ref_model="base", attacks=["loss", "ref", "sama"])
    assert_same_scores(run, expected, atol=1e-5)
    assert_mimir_files_match(run)
    raw_data = json.loads((OUTPUT_DIRECTORY / "raw_data.json").read_text())
    assert raw_data == {"member": MEMBERS[1:], "nonmember": NONMEMBERS[1:]}
    assert run.summary().verdict.kind in output.lower()
    assert "The stand-in writes" not in output
    assert not list(RUN_PY.parent.rglob("__pycache__"))


def test_hosted_causal_model_also_runs_an_attack_that_only_the_checkout_has(run_cli):
    config = create_experiment("llama", blackbox_attacks=["loss", "ref", "refined_max_loss"])
    run_cli(RUN_PY, "--config", config, "--attack", "wbc")
    run = dlm.load_run(OUTPUT_DIRECTORY)
    assert_mimir_files_match(run)
    expected = dlm.audit("tuned", MEMBERS, NONMEMBERS, ref_model="base", attacks=["loss", "ref", "wbc", "min_k:k=0"])
    # With k=0, Min-K% is the lowest token log probability, which is the negative of the checkout's score.
    native_result, equivalent_result = run.attacks.pop("refined_max_loss"), expected.attacks.pop("min_k_k-0.0")
    assert native_result.origin == "MIMIR"
    assert native_result.forward_passes == {"target": len(MEMBERS) + len(NONMEMBERS)}
    np.testing.assert_allclose(native_result.scores, equivalent_result.scores, atol=1e-4)
    assert_same_scores(run, expected, atol=1e-5)


def test_attack_that_only_the_checkout_has_is_rejected_for_a_masked_model(run_cli):
    output = run_cli(RUN_PY, "--config", create_experiment("llada"), "--attack", "refined_max_loss", status=2)
    assert "refined_max_loss" in output
    assert "masked model" in output
    assert not OUTPUT_DIRECTORY.exists()


@pytest.mark.parametrize("name", ["get_mia_scores", "LanguageModel"])
def test_run_py_that_lacks_a_required_name_is_rejected(name, run_cli):
    run_py = shutil.copytree(RUN_PY.parent, Path("fork")) / "run.py"
    run_py.write_text(f"{run_py.read_text()}\ndel {name}\n")
    output = run_cli(run_py, "--config", create_experiment("llada"), "--attack", "sama", status=2)
    assert f"does not define {name}" in output
    assert not OUTPUT_DIRECTORY.exists()
