"""Files that a release wrote can be read by every later release.

Each directory in stored/ was written by a release with that format, and its paths made relative. Never recreate one.
"""

import functools
import json
import shutil
import types
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import assertions
from support.model_factory import open_model
from support.stored import MEMBERS, NONMEMBERS, POOL, READOUT_ATTACKS, SHADOW_OPTIONS, build_inputs

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin import Query, option, readouts
from mimir_dlm_plugin.attacks import ez, gradnorm, informia, its, min_k_plus_plus, rarity, trajectory
from mimir_dlm_plugin.engine.bound_query import BoundQuery
from mimir_dlm_plugin.engine.runner import Runner
from mimir_dlm_plugin.registry import mimir_wrapper
from mimir_dlm_plugin.runs import shadow
from mimir_dlm_plugin.settings import TrainingSettings

ATTACKS = ["rarity", "sama:steps=2", "min_k++", "informia", "trajectory:features=8,masks=2,classifier=shadows"]
TEXT_FILES = ("members.jsonl", "nonmembers.jsonl")


@pytest.fixture(autouse=True)
def stored_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "stored/v1", tmp_path / "stored"))
    build_inputs()


@pytest.fixture
def forbid_forward_pass(monkeypatch):
    monkeypatch.setattr(Runner, "compute_hidden_states", lambda *_: pytest.fail("A forward pass ran."))


assert_same_scores = functools.partial(assertions.assert_same_scores, atol=1e-4)


def test_fingerprints_are_unchanged():
    lora = open_model("lora", device="cpu")
    assert open_model("tuned", device="cpu").fingerprint == "5e35eb76bf2c765d567572fb39fdf03f"
    assert lora.fingerprint == "4763fdadf90f125480d6c57751d9f392"
    assert lora.base.fingerprint == "5f80fca71d5debcb87011a2aae961193"


def test_query_digests_are_unchanged():
    mimir_instance = mimir_wrapper._MimirAttackRunner(object, types.SimpleNamespace(random_seed=0))
    expected = {
        readouts.LogProb(): "e43add7c0732abc1",
        readouts.Entropy(): "b0cc1241c8872d76",
        readouts.TopTokens(3): "d23bca51d62dddb3",
        min_k_plus_plus.Standardised(): "b3dd618871ed4f65",
        informia.InformationGain(): "3c86896982f17eb2",
        ez.Missed(): "3ce5734217cadbcd",
        gradnorm.GradientNorm(): "0bb74507f1c8adb8",
        its.MeanAttention(): "e89136e2c9aa4ee4",
        trajectory.HiddenSummary(): "8cbe0ca5144e98d4",
        trajectory.AttentionSummary(): "f38a88dd170a0e84",
        rarity.GapWithImprint(): "7ee65cb75e039b39",
        mimir_wrapper._Call(mimir_instance, "w1"): "742a5b1ef8cc1a1e",
    }
    models = (open_model("tuned", device="cpu"),)
    queries = {readout: BoundQuery(Query([5, 6, 7], [1], [1], readout, prefix=[9]), models) for readout in expected}
    assert {readout: query.digest.hex()[:16] for readout, query in queries.items()} == expected


@pytest.mark.parametrize(
    ("directory", "target", "options"),
    [
        ("file_run", "tuned", {"ref_model": "base", "attacks": ["rarity", "loss", "ref", "sama:steps=2"]}),
        ("lora_run", "lora", {"attacks": ["rarity", "ref"], "no_controls": True}),
        ("readout_run", "tuned", {"ref_model": "base", "attacks": READOUT_ATTACKS, "no_controls": True}),
    ],
)
def test_stored_run_and_its_cache_need_no_forward_pass(
    directory, target, options, forbid_forward_pass, omit_held_out_loss
):
    stored = dlm.load_run(directory)
    dlm.write_report(directory, "page.html")
    assert all(key in Path("page.html").read_text() for key in stored.attacks)
    rebuilt = dlm.audit(target, *TEXT_FILES, query_cache=f"{directory}/queries", **options)
    resumed = dlm.audit(target, *TEXT_FILES, out=directory, **options)
    for run in (rebuilt, resumed, dlm.load_run(directory)):
        assert_same_scores(run, stored)
    assert set(stored.controls) <= set(resumed.controls)
    assert not any(result.is_outdated for result in resumed.attacks.values())


def test_attack_is_added_to_a_stored_run_from_its_files(forbid_forward_pass):
    assert list(dlm.add("file_run", "zlib").attacks) == ["rarity", "loss", "ref-base", "sama_steps-2", "zlib"]


def test_stored_run_with_different_tokenization_is_archived_and_scored_again():
    stored = dlm.load_run("chat_run")
    run = dlm.audit("tuned", *(f"chat_{name}" for name in TEXT_FILES), ref_model="base", attacks="ref", out="chat_run")
    assert set(run.attacks) == {f"{key}{scope}" for key in (*stored.attacks, "ref-base") for scope in ("", "@prompt")}
    assert any("scored other tokens" in line for line in run.summary().verdict.details)
    assert dlm.load_run("chat_run/format-1") == stored
    assert Path("chat_run/format-1/loss_results.json").exists()


def test_adding_an_attack_to_a_run_with_different_tokenization_keeps_its_attacks():
    stored_keys = set(dlm.load_run("chat_run").attacks)
    assert stored_keys < set(dlm.add("chat_run", "zlib").attacks)


def test_stored_classifier_gives_the_stored_scores(omit_held_out_loss):
    stored, options = dlm.load_run("audit"), {"ref_model": "base", "attacks": ATTACKS, "no_controls": True}
    rebuilt = dlm.audit("tuned", MEMBERS, NONMEMBERS, query_cache="audit/queries", **options)
    # This sample predates a correction of the imprint, which changed the cache name of rarity's readout.
    assert rebuilt.passes_run == sum(rebuilt.attacks["rarity"].forward_passes.values())
    assert_same_scores(rebuilt, stored)
    assert_same_scores(dlm.audit("tuned", MEMBERS, NONMEMBERS, out="audit", **options), stored)


def test_stored_shadow_directory_is_reused_after_the_recipe_gains_an_option(forbid_forward_pass, monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class ExtendedTrainingSettings(TrainingSettings):
        new_option: int = option(0)

    for module in (shadow, dlm.api):
        monkeypatch.setattr(module, "TrainingSettings", ExtendedTrainingSettings)
    monkeypatch.setattr(shadow, "train_model", lambda *_: pytest.fail("A shadow model was trained again."))
    expected = json.loads(Path("shadow_run/classifier.json").read_text())
    dlm.shadow("base", POOL, "shadow_run", **SHADOW_OPTIONS)
    actual = json.loads(Path("shadow_run/classifier.json").read_text())
    assert actual["pool"] == expected["pool"]
    assert actual["classifiers"][0]["classifier"]["mean"] == pytest.approx(
        expected["classifiers"][0]["classifier"]["mean"]
    )


def test_stored_training_record_is_read():
    shutil.copy("finetune.json", "tuned")
    assert open_model("tuned").training_record["recipe"]["epochs"] == 1


@pytest.mark.parametrize(
    "path",
    ["file_run/run.json", "shadow_run/shadow.json", "shadow_run/classifier.json", "shadow_run/shadow_1/finetune.json"],
)
def test_file_with_a_newer_format_version_is_rejected(path):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | {"format_version": 99}))
    with pytest.raises(dlm.AuditError, match="format_version=99"):
        if path.startswith("file_run"):
            dlm.load_run("file_run")
        else:
            dlm.shadow("base", POOL, "shadow_run", **SHADOW_OPTIONS)
