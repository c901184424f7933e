"""Hosted runs against a real checkout of MIMIR, located by MIMIR_CHECKOUT."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support.assertions import assert_same_scores
from support.model_factory import write_jsonl
from support.processes import run_hosted, run_torchrun

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.mimir_io.config import read_config


def test_path_outside_a_mimir_checkout_is_rejected(masked_fixture, tmp_path, run_cli):
    assert "not the run.py of a MIMIR checkout" in run_cli(
        tmp_path / "run.py", "--config", masked_fixture.write_config(tmp_path), status=2
    )


def test_configs_shipped_with_mimir_load(mimir_checkout):
    configs = [read_config(path) for path in (mimir_checkout / "configs").glob("*.json")]
    assert len(configs) >= 13
    assert all(config["experiment_name"] and config["base_model"] for config in configs)


def test_hosted_runs_in_one_or_two_processes_equal_a_standalone_run(mimir_checkout, masked_fixture, tmp_path, run_cli):
    nonmember_file = write_jsonl(tmp_path / "nonmembers.jsonl", masked_fixture.nonmembers[:15])
    arguments = [
        "--config",
        masked_fixture.write_config(tmp_path, presampled_dataset_nonmember=str(nonmember_file)),
        "--num_shots",
        2,
    ]
    arguments += [f"--attack={name}" for name in ("sama:steps=4", "rarity", "recall", "trajectory:features=8,masks=2")]
    assert "The model leaks" in run_hosted(mimir_checkout / "run.py", *arguments)
    run_torchrun(mimir_checkout / "run.py", *arguments, "--out", tmp_path / "two_processes")
    run_cli("run", *arguments, "--out", tmp_path / "standalone")
    hosted_directory, standalone_run = (
        masked_fixture.get_results_directory(tmp_path),
        dlm.load_run(tmp_path / "standalone"),
    )
    for directory in (hosted_directory, tmp_path / "two_processes"):
        assert_same_scores(dlm.load_run(directory), standalone_run)
        assert {path.name for path in directory.iterdir()} == {
            path.name for path in (tmp_path / "standalone").iterdir()
        }
    assert [len(scores) for scores in standalone_run.scores("recall")] == [24, 13]
    subprocess.run(
        [
            sys.executable,
            mimir_checkout / "local/parse_results.py",
            hosted_directory,
            "--output",
            tmp_path / "parsed.json",
        ],
        check=True,
    )
    (parsed,) = json.loads((tmp_path / "parsed.json").read_text())["tiny_set"]
    assert parsed["ref-base_results.json"]["roc_auc"] == pytest.approx(
        standalone_run.summary().attacks["ref-base"].auc.value
    )


FORK_SOURCE = """
from mimir.attacks.all_attacks import Attack
get_original_attacker = get_attacker
class MinTokenAttack(Attack):
    def _attack(self, document, probs, tokens=None, **kwargs):
        return -min(self.target_model.get_probabilities(document))
def get_attacker(name):
    return MinTokenAttack if name == "min_token" else get_original_attacker(name)
"""


def test_attack_defined_only_in_the_checkout_runs_natively(mimir_checkout, causal_fixture, tmp_path):
    shutil.copytree(mimir_checkout / "mimir", tmp_path / "fork/mimir")
    shutil.copy(mimir_checkout / "run.py", tmp_path / "fork")
    with (tmp_path / "fork/mimir/attacks/utils.py").open("a") as file:
        file.write(FORK_SOURCE)
    config = causal_fixture.write_config(tmp_path, blackbox_attacks=["ref", "min_token"])
    run_hosted(tmp_path / "fork/run.py", "--config", config, "--attack", "min_k:k=0", "--no_controls")
    run = dlm.load_run(causal_fixture.get_results_directory(tmp_path))
    assert run.attacks["min_token"].origin == "MIMIR"
    np.testing.assert_allclose(run.attacks["min_token"].scores, run.attacks["min_k_k-0.0"].scores, atol=1e-4)
    result = json.loads((causal_fixture.get_results_directory(tmp_path) / "min_token_results.json").read_text())
    np.testing.assert_allclose(result["predictions"]["member"], -run.scores("min_token")[0])


def test_hosted_run_accepts_token_arrays_of_different_shapes(mimir_checkout, masked_fixture, tmp_path):
    for side, shape in (("member", (3, 9)), ("nonmember", (5, 7))):
        np.save(tmp_path / side, np.random.default_rng(0).integers(2, 40, shape))
    array_files = {f"presampled_dataset_{side}": str(tmp_path / f"{side}.npy") for side in ("member", "nonmember")}
    run_hosted(
        mimir_checkout / "run.py", "--config", masked_fixture.write_config(tmp_path, pretokenized=True, **array_files)
    )
    assert [len(side) for side in dlm.load_run(masked_fixture.get_results_directory(tmp_path)).scores("ref-base")] == [
        3,
        5,
    ]
