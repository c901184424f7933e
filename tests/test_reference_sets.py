"""`lira`, `rmia` and `diana`, and the reference sets that the first two use."""

import json
import shutil

import numpy as np
import pytest
import torch
from scipy import special, stats
from support.model_factory import build_checkpoint, create_sentences, write_jsonl

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.attacks.diana import Diana, GapMoments
from mimir_dlm_plugin.attacks.lira import LiRA
from mimir_dlm_plugin.attacks.rmia import RMIA
from mimir_dlm_plugin.reference_probes import ReferenceLogProbs
from mimir_dlm_plugin.results.validity import find_coverage_gaps
from mimir_dlm_plugin.testing import fake_world

# The axes are the text, the model (the target, 3 IN models and 4 OUT models) and the token.
LOG_PROBS = -np.random.default_rng(0).exponential(2, (20, 8, 5))
VALUES = [ReferenceLogProbs(np.arange(5), rows[0], rows[1:4], rows[4:]) for rows in LOG_PROBS]
MEMBERS, NONMEMBERS = create_sentences(12, 1), create_sentences(12, 2)
TRAINING_OPTIONS = {"epochs": 6, "learning_rate": 2e-2, "lora_rank": 4, "batch_size": 12, "quiet": True}


@pytest.mark.parametrize("unit", ["text", "token"])
def test_lira_equals_the_gaussian_tests_of_scipy(unit):
    signals = special.logit(np.exp(LOG_PROBS.mean(2, keepdims=True) if unit == "text" else LOG_PROBS))
    target, in_signals, out_signals = signals[:, 0], signals[:, 1:4], signals[:, 4:]
    for variance in ("global", "individual"):
        in_gaussian, out_gaussian = (
            stats.norm(values.mean(1), out_signals.std() if variance == "global" else values.std(1))
            for values in (in_signals, out_signals)
        )
        online_scores = LiRA(online=True, variance=variance, unit=unit).aggregate(VALUES)
        np.testing.assert_allclose(online_scores, (in_gaussian.logpdf(target) - out_gaussian.logpdf(target)).mean(1))
        expected = special.ndtri_exp(out_gaussian.logcdf(target)).mean(1)
        np.testing.assert_allclose(LiRA(variance=variance, unit=unit).aggregate(VALUES), expected, rtol=1e-6)


@pytest.mark.parametrize("options", [{}, {"a": 0.3}, {"gamma": 2}, {"online": True}])
def test_rmia_equals_the_pairwise_test_of_the_paper(options):
    attack, probabilities = RMIA(**options), stats.gmean(np.exp(LOG_PROBS), axis=2)
    in_means, out_means = probabilities[:, 1:4].mean(1), probabilities[:, 4:].mean(1)
    marginals = (in_means + out_means) / 2 if attack.online else ((1 + attack.a) * out_means + 1 - attack.a) / 2
    ratios = probabilities[:, 0] / marginals
    np.testing.assert_allclose(attack.aggregate(VALUES), (ratios[:, None] / ratios > attack.gamma).mean(1))


def test_diana_uses_the_moments_of_the_gap_under_the_target():
    target, reference = torch.randn(2, 3, 7, generator=torch.Generator().manual_seed(0)).double().log_softmax(2)
    moments = GapMoments().compare(target.clone(), reference.clone(), torch.arange(3)).numpy()
    gaps, probabilities = (target - reference).numpy(), target.exp().numpy()
    variances = np.array([np.cov(gaps[row], aweights=probabilities[row], ddof=0) for row in range(3)])
    centred_gaps = gaps.diagonal() - stats.entropy(probabilities, reference.exp(), axis=1)
    expected = centred_gaps / (variances + np.median(variances)) / -reference.diagonal().mean().item()
    np.testing.assert_allclose(Diana().aggregate([(np.arange(3), moments)])[0].evidence, expected)


def test_reference_set_shares_masks_with_ref_and_ignores_the_order_of_the_references():
    world = fake_world()
    texts, options = (world.members[:3], world.nonmembers[:3]), {"no_controls": True, "no_model_check": True}
    ref_run = dlm.audit(world.target, *texts, ref_model=world.shadows, attacks="ref", **options)
    runs = [
        dlm.audit(world.target, *texts, ref_model=references, attacks=attacks, **options)
        for references, attacks in ((world.shadows, ["ref", "lira"]), (world.shadows[::-1], "lira"))
    ]
    assert runs[0].passes_run == ref_run.passes_run
    assert runs[0].attacks["lira"].passes_per_text == {"target": 4, "reference": 8}
    np.testing.assert_allclose(runs[0].attacks["lira"].scores, runs[1].attacks["lira"].scores, atol=1e-5)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A base model, a LoRA that was trained on `MEMBERS`, and four shadow LoRAs whose pool has both sets."""
    path = tmp_path_factory.mktemp("reference_sets")
    base = build_checkpoint("llama", path / "base", scale=0.1)
    dlm.finetune(base, MEMBERS, path / "target", **TRAINING_OPTIONS)
    dlm.shadow(base, MEMBERS + NONMEMBERS, path / "shadows", attacks="lira", shadows=4, **TRAINING_OPTIONS)
    return path


def audit_target(directory, attacks, nonmembers=NONMEMBERS, **options):
    return dlm.audit(directory / "target", MEMBERS, nonmembers, attacks=attacks, no_controls=True, **options)


@pytest.mark.xdist_group("reference_sets")
def test_shadow_references_detect_a_leak_but_cannot_clear_a_model(directory):
    attacks = [f"{name}:online={online},shadows={directory}/shadows" for name in ("lira", "rmia") for online in "01"]
    run = audit_target(directory, attacks)
    assert min(metrics.auc.value for metrics in run.summary().attacks.values()) > 0.9
    assert [result.setup["models_per_text"] for result in run.attacks.values()] == [
        {"in": in_count, "out": 2} for in_count in (0, 2, 0, 2)
    ]
    assert "tuned references can hide a leak" in next(find_coverage_gaps(run.summary()))
    assert not any(MEMBERS[0] in path.read_text() for path in directory.glob("shadows/**/*.json"))


@pytest.mark.xdist_group("reference_sets")
def test_add_restores_the_reference_set_and_omits_the_base_from_it(directory, tmp_path):
    references = [directory / "base", *sorted(directory.glob("shadows/shadow_*"))]
    files = write_jsonl(tmp_path / "members.jsonl", MEMBERS), write_jsonl(tmp_path / "nonmembers.jsonl", NONMEMBERS)
    dlm.audit(
        directory / "target", *files, ref_model=references, attacks="lira", out=tmp_path / "run", no_controls=True
    )
    run = dlm.add(tmp_path / "run", ["lira", "rmia"])
    assert (list(run.attacks), run.passes_run) == (["lira", "rmia"], 0)
    assert len(run.attacks["rmia"].setup["reference_set"]) == 4
    with pytest.raises(dlm.AuditError, match="other options or files"):
        dlm.add(tmp_path / "run", "lira", ref_model=references[1:3])


@pytest.mark.xdist_group("reference_sets")
def test_invalid_reference_set_is_rejected_before_weights_load(directory, tmp_path, forbid_weight_loading):
    shadows = directory / "shadows"
    other_base_shadows = shutil.copytree(shadows, tmp_path / "shadows")
    record_path = other_base_shadows / "shadow_1/finetune.json"
    record = json.loads(record_path.read_text())
    record["base_weights"] = {key: values[::-1] for key, values in record["base_weights"].items()}
    record_path.write_text(json.dumps(record))
    for attack, options, message in (
        ("lira", {}, "at least 2 distinct references"),
        ("lira", {"ref_model": [shadows / "shadow_1"] * 2}, "at least 2 distinct references"),
        ("rmia", {"ref_model": directory / "target"}, "is the target itself"),
        ("rmia", {"ref_model": shadows / "shadow_1"}, "not trained on the text"),
        ("lira:variance=individual", {"ref_model": [shadows / "shadow_1", shadows / "shadow_2"]}, "needs 2 OUT"),
        (f"lira:online=true,shadows={shadows}", {"nonmembers": create_sentences(3, 9)}, "3 of 15 texts have no record"),
        (f"lira:shadows={shadows}", {"max_length": 9}, "--max_length None, and this run has 9"),
        (f"lira:shadows={directory}", {}, "has no shadow.json"),
        (f"lira:shadows={other_base_shadows}", {}, "is not the base of"),
    ):
        with pytest.raises(dlm.AuditError, match=message):
            audit_target(directory, attack, **options)
