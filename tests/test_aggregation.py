"""`Attack.aggregate`, and the access and cost that each result records."""

import json
import pickle
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin import CoveringAttack, Need, TokenScore
from mimir_dlm_plugin.report.tables import export_table
from mimir_dlm_plugin.testing import check_attack, fake_world


@dataclass(frozen=True)
class CentredGap(CoveringAttack):
    name = "centred"
    fault: str = ""

    def needs(self):
        return Need.SAME_TOKENS

    def measure(self, doc):
        score = TokenScore(doc.positions, (yield from self.gaps(doc)))
        return (lambda: score) if self.fault == "pickle" else score

    def aggregate(self, values):
        mean = np.mean(values)
        if self.fault == "index":
            return range(len(values))
        scores = [TokenScore(value.positions, value.evidence - mean) for value in values]
        return scores[1:] if self.fault == "count" else scores


def audit_fake_world(attacks, members=None, nonmembers=None, **options):
    world = fake_world(causal=True)
    members, nonmembers = members or world.members, nonmembers or world.nonmembers
    options = {"no_controls": True, "no_model_check": True, "quiet": True} | options
    return dlm.audit(world.target, members, nonmembers, ref_model=world.reference, attacks=attacks, **options)


def test_aggregate_receives_each_distinct_document_once_and_keeps_window_scores():
    run = audit_fake_world([CentredGap(), "ref"], members=fake_world().members + fake_world().members[:1] * 5)
    actual, gaps = run.attacks["centred"], run.attacks["ref-fake-reference"]
    mean = np.delete(gaps.values, range(16, 21)).mean()
    np.testing.assert_allclose(actual.values, gaps.values - mean, atol=1e-6)
    np.testing.assert_allclose(
        actual.window_scores["first8"], np.subtract(gaps.window_scores["first8"], mean), atol=1e-5
    )


def test_aggregation_order_is_independent_of_labels_and_file_order():
    world, attack = fake_world(), CentredGap(fault="index")
    (expected,) = audit_fake_world(attack).attacks.values()
    (actual,) = audit_fake_world(attack, world.nonmembers[::-1], world.members[::-1]).attacks.values()
    assert actual.scores[::-1] == expected.scores


def test_check_attack_exercises_aggregate():
    check_attack(CentredGap())
    for fault, message in (("count", "31 scores for 32 values"), ("pickle", "Pickl")):
        with pytest.raises(AssertionError, match=message):
            check_attack(CentredGap(fault=fault))


def test_token_score_survives_pickling():
    score = pickle.loads(pickle.dumps(TokenScore([3, 5], [1.0, 2.0], [1, 3])))
    assert (score, score.positions.tolist(), score.weights.tolist()) == (1.75, [3, 5], [1, 3])


def test_results_record_access_and_count_backward_passes(tmp_path, run_cli):
    run = audit_fake_world(["loss", "gradnorm"], out=tmp_path, no_controls=False)
    assert {result.access for result in run.controls.values()} == {"none"}
    attacks = json.loads((tmp_path / "summary.json").read_text())["attacks"]
    for key, access, pass_count in (("loss", "logits", 1), ("gradnorm", "weights", 3)):
        assert (attacks[key]["access"], attacks[key]["passes_per_text"]) == (access, {"target": pass_count})
        for suffix in (".csv", ".md", ".tex"):
            lines = export_table({"run": run.summary()}, suffix).splitlines()
            assert access in next(line for line in lines if key in line and "held_out_loss" not in line)
    assert "<td>weights</td>" in (tmp_path / "report.html").read_text()
    assert "backward pass. (access: weights)" in run_cli("list")


def test_stored_run_of_format_1_opens_with_the_access_that_its_attacks_declare():
    run = dlm.load_run(Path(__file__).parent / "stored/v1/readout_run")
    for result in run.attacks.values():
        assert result.access == dlm.runs.specs.parse_spec(result.name, result.options).attack.get_access()
    assert {result.access for result in run.attacks.values()} == {"logits", "weights"}
