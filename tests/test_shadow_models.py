"""Shadow models, and the reporting of attacks that use labels."""

import json
from unittest import mock

import numpy as np
import pytest
from support.model_factory import create_sentences

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin import AuditError
from mimir_dlm_plugin.classifiers.storage import ShadowFile
from mimir_dlm_plugin.runs import shadow

ATTACK = "trajectory:features=8,masks=2,classifier=logistic"


SHADOW_OPTIONS = {"epochs": 40, "learning_rate": 3e-3, "batch_size": 24, "shadows": 2}


def test_shadow_training_resumes_and_its_classifier_does_not_use_target_labels(
    masked_fixture, tmp_path, monkeypatch, run_cli
):
    pool, shadow_directory = create_sentences(48, seed=7), tmp_path / "shadows"
    trained_names, train_model = [], shadow.train_model

    def interrupt_second_training(*arguments):
        trained_names.append(arguments[2].name)
        if len(trained_names) == 2:
            raise KeyboardInterrupt
        train_model(*arguments)

    monkeypatch.setattr(shadow, "train_model", interrupt_second_training)
    with pytest.raises(KeyboardInterrupt):
        dlm.shadow(masked_fixture.reference, pool, shadow_directory, attacks=ATTACK, **SHADOW_OPTIONS)
    dlm.shadow(masked_fixture.reference, pool, shadow_directory, attacks=ATTACK, **SHADOW_OPTIONS)
    assert trained_names == ["shadow_1", "shadow_2", "shadow_2"]
    saved = json.loads((shadow_directory / "classifier.json").read_text())
    assert saved["format_version"] == 1
    assert len(saved["classifiers"][0]["feature_names"]) == 8

    attack = f"trajectory:classifier={shadow_directory}"
    run = masked_fixture.audit(attack)
    swapped_run = masked_fixture.audit(attack, members=masked_fixture.nonmembers, nonmembers=masked_fixture.members)
    ((key, result),) = run.attacks.items()
    assert result.knowledge == "shadow labels"
    assert run.summary().primary_attack.auc.value > 0.6
    np.testing.assert_allclose(run.scores(key)[0], swapped_run.scores(key)[1], atol=1e-3)
    score_run = dlm.score(masked_fixture.target, masked_fixture.members, masked_fixture.nonmembers, attacks=attack)
    member_scores, nonmember_scores = run.scores(key)
    expected_p_values = (1 + (nonmember_scores >= member_scores[:, None]).sum(1)) / (1 + len(nonmember_scores))
    np.testing.assert_allclose(score_run.summary().calibration[key].p_values, expected_p_values)

    with pytest.raises(AuditError, match=r"member row 2\) are in the pool"):
        masked_fixture.audit(attack, members=["w1 w2", f" {pool[3]}\n"])
    with pytest.raises(AuditError, match="No saved classifier matches trajectory with"):
        masked_fixture.audit(f"{attack},features=46")
    with pytest.raises(AuditError, match="another recipe"):
        dlm.shadow(masked_fixture.reference, pool, shadow_directory, attacks=ATTACK, **SHADOW_OPTIONS | {"epochs": 1})


def test_shadow_command_rejects_an_attack_without_a_classifier(masked_fixture, tmp_path, run_cli):
    arguments = ["shadow", "--base_model", masked_fixture.reference, "--pool", masked_fixture.member_file]
    assert "no classifier to train" in run_cli(*arguments, "--out", tmp_path / "shadows", "--attack", "sama", status=2)


def test_adding_a_shadow_classifier_invalidates_an_audit_only_if_it_replaces_the_one_used(
    masked_fixture, tmp_path, monkeypatch
):
    shadow_directory, attack = tmp_path / "shadows", f"trajectory:classifier={tmp_path / 'shadows'}"

    def fit_classifiers(attacks, **training_options):
        dlm.shadow(
            masked_fixture.reference,
            create_sentences(24, seed=7),
            shadow_directory,
            attacks=attacks,
            shadows=1,
            epochs=1,
            **training_options,
        )
        return [
            (entry.options["features"], entry.classifier.kind)
            for entry in ShadowFile.read(shadow_directory).classifiers
        ]

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(shadow, "train_model", mock.Mock(side_effect=MemoryError))
        fit_classifiers(ATTACK, batch_size=64)
    fit_classifiers(ATTACK)
    masked_fixture.audit(attack, out=tmp_path / "audit")
    fit_classifiers(ATTACK.replace("features=8", "features=elbo"))
    assert masked_fixture.audit(attack, out=tmp_path / "audit").passes_run == 0
    forest_attack = ATTACK.replace("logistic", "forest,importance=false")
    assert fit_classifiers(forest_attack) == [("8", "forest"), ("elbo", "logistic")]
    with pytest.raises(AuditError, match="other options or files"):
        masked_fixture.audit(attack, out=tmp_path / "audit")
    with pytest.raises(AuditError, match="one classifier for each"):
        fit_classifiers([ATTACK, forest_attack])


def test_results_table_shows_label_knowledge_and_lists_supervised_attacks_last(masked_fixture, tmp_path, run_cli):
    output = run_cli(
        "run", *masked_fixture.build_arguments(tmp_path), "--attack", ATTACK, "--attack", "recall", "--attack", "loss"
    )
    rows = [line for line in output.splitlines() if "0.1%" not in line and "*  " in line]
    assert [row.rsplit("  ", 1)[1] for row in rows][-1] == "target's labels"
    assert {row.rsplit("  ", 1)[1] for row in rows} == {"no labels", "known examples", "target's labels"}
