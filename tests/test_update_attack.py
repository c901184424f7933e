"""The `update` attack, on trained tiny models."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers
from support.assertions import assert_same_scores
from support.model_factory import build_checkpoint, create_sentences, create_tokenizer

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.attacks.update import WhitenedUpdate
from mimir_dlm_plugin.attacks.update_direction import factorize_update
from mimir_dlm_plugin.derivatives import LinearLayer, QuerySample
from mimir_dlm_plugin.engine.second_moments import MomentCollector
from mimir_dlm_plugin.results.validity import find_coverage_gaps

ATTACK, KEY = "update:passes=8", "update_passes-8"


def get_scores(run):
    return np.concatenate(run.scores(KEY))


@pytest.fixture(scope="module")
def causal_lora(causal_fixture, tmp_path_factory):
    directory = tmp_path_factory.mktemp("lora")
    dlm.finetune(causal_fixture.reference, causal_fixture.members, directory, lora_rank=8, learning_rate=1e-3, epochs=3)
    return directory


@pytest.mark.parametrize(("trained", "expected"), [("q v up", "up"), ("q v", "q"), ("v", "v")])
def test_layer_budget_goes_to_the_last_layers_with_the_widest_outputs(trained, expected):
    widths = {"q": 64, "v": 16, "up": 256}
    layers = [LinearLayer(f"{index}.{name}", widths[name], 64, False) for index in range(4) for name in trained.split()]
    selected = WhitenedUpdate(QuerySample([]), 2).select_layers([*layers, LinearLayer("head", 300, 64, True)])
    assert [layer.name for layer in selected] == [f"2.{expected}", f"3.{expected}", "head"]


@pytest.mark.parametrize("lora_rank", [0, 8])
@pytest.mark.parametrize(("objective", "pass_count"), [("masked", 8), ("causal", 2)])
def test_update_finds_the_leak_of_a_short_training_run(objective, pass_count, lora_rank, request, tmp_path):
    fixture = request.getfixturevalue(f"{objective}_fixture")
    members, nonmembers = create_sentences(60, seed=11), create_sentences(60, seed=12)
    epochs = {"causal": 1, "masked": 24}[objective]
    dlm.finetune(fixture.reference, members, tmp_path, epochs=epochs, learning_rate=3e-4, lora_rank=lora_rank)
    run = fixture.audit(ATTACK, base_model=tmp_path, members=members, nonmembers=nonmembers)
    attacks = run.summary().attacks
    assert attacks[KEY].auc.low > 0.55
    assert attacks[KEY].result.passes_per_text == pytest.approx({"target": pass_count}, abs=0.1)


def test_scores_are_invariant_to_labels_order_batch_size_and_model_swapping(masked_fixture):
    expected = masked_fixture.audit(ATTACK)
    sides = {"members": masked_fixture.nonmembers[::-1], "nonmembers": masked_fixture.members[::-1]}
    actual = masked_fixture.audit(ATTACK, **sides, batch_size=3, one_model_at_a_time=True)
    np.testing.assert_allclose(get_scores(actual)[::-1], get_scores(expected), atol=5e-3)


def test_bfloat16_scores_agree_with_float32_scores(masked_fixture):
    scores = [get_scores(masked_fixture.audit(ATTACK, dtype=dtype)) for dtype in ("float32", "bfloat16")]
    assert np.corrcoef(scores)[0, 1] > 0.97


def test_merged_lora_has_the_scores_of_the_lora(causal_fixture, causal_lora):
    base = transformers.AutoModelForCausalLM.from_pretrained(causal_fixture.reference)
    merged = peft.PeftModel.from_pretrained(base, causal_lora).merge_and_unload()
    actual = causal_fixture.audit(ATTACK, base_model=merged, tokenizer=create_tokenizer())
    assert_same_scores(actual, causal_fixture.audit(ATTACK, base_model=causal_lora), atol=0.02)


@pytest.mark.parametrize("rank", [1, 4, 16, None])
def test_rank_is_recovered_from_a_bfloat16_merge_and_not_invented(rank):
    torch.manual_seed(0)
    matrix = (0.02 * torch.randn(384, 128)).bfloat16().float()
    update = 2e-4 * torch.randn(384, rank or 128) @ torch.randn(rank or 128, 128)
    if rank is None:
        # A full update often has one dominant direction.
        update += 2e-3 * torch.randn(384, 1) * torch.randn(128)
    factors = factorize_update(update if rank == 1 else (matrix + update).bfloat16().float() - matrix)
    assert (factors and len(factors[1])) == rank


def test_second_moments_are_reused_for_another_checkpoint(causal_fixture, causal_lora, tmp_path, monkeypatch):
    expected = causal_fixture.audit(ATTACK, base_model=causal_lora)
    causal_fixture.audit(ATTACK, query_cache=str(tmp_path))
    monkeypatch.setattr(MomentCollector, "collect", lambda *_: pytest.fail("the moments were computed again"))
    assert_same_scores(causal_fixture.audit(ATTACK, base_model=causal_lora, query_cache=str(tmp_path)), expected)


def test_unchanged_weights_give_equal_scores_and_no_clearance(causal_fixture):
    run = causal_fixture.audit(ATTACK, base_model=causal_fixture.reference)
    assert not get_scores(run).any()
    assert run.summary().verdict.kind == "inconclusive"


def test_training_outside_the_linear_layers_is_a_coverage_gap(causal_fixture):
    network = transformers.AutoModelForCausalLM.from_pretrained(causal_fixture.reference)
    names = [name for name, module in network.named_modules() if module is network.get_input_embeddings()]
    network = peft.get_peft_model(network, peft.LoraConfig(target_modules=names, init_lora_weights=False))
    run = causal_fixture.audit([ATTACK, "ref"], base_model=network, ref_model=None, tokenizer=create_tokenizer())
    assert any("update scored every text 0" in gap for gap in find_coverage_gaps(run.summary()))


def test_reference_of_another_architecture_omits_or_refuses_update(causal_fixture, tmp_path, forbid_weight_loading):
    reference = str(build_checkpoint("qwen2", tmp_path))
    with pytest.raises(dlm.AuditError, match="has another architecture than"):
        causal_fixture.audit("update", ref_model=reference)


def test_default_attacks_include_update_only_with_the_same_architecture(causal_fixture, tmp_path):
    references = [str(build_checkpoint("qwen2", tmp_path / "other")), causal_fixture.reference]
    keys = set(causal_fixture.audit(None, ref_model=references).attacks)
    assert {key for key in keys if key.startswith("update")} == {"update-base"}
    assert not any(key.startswith("update") for key in causal_fixture.audit(None, ref_model=references[0]).attacks)


def test_report_highlights_come_from_the_cached_derivatives(causal_fixture, tmp_path, monkeypatch):
    causal_fixture.audit("update", out=tmp_path)
    monkeypatch.setattr(dlm.models.model.Model, "network", property(lambda _: pytest.fail("a model was loaded")))
    causal_fixture.audit("update", out=tmp_path, show_texts=True)
    assert "<mark" in (tmp_path / "report.html").read_text()
    assert json.loads((tmp_path / "summary.json").read_text())["attacks"]["update"]["access"] == "weights"


@pytest.mark.parametrize("is_loaded", [False, True])
def test_scores_do_not_depend_on_the_callers_gradient_mode(is_loaded, causal_fixture, causal_lora):
    options = {"base_model": causal_lora}
    if is_loaded:
        base = transformers.AutoModelForCausalLM.from_pretrained(causal_fixture.reference)
        options = {"base_model": peft.PeftModel.from_pretrained(base, causal_lora), "tokenizer": create_tokenizer()}
    with torch.inference_mode():
        actual = causal_fixture.audit(ATTACK, **options)
    assert_same_scores(actual, causal_fixture.audit(ATTACK, **options))


def test_reference_that_was_created_in_inference_mode_gives_the_same_scores(causal_fixture):
    with torch.inference_mode():
        reference = transformers.AutoModelForCausalLM.from_pretrained(causal_fixture.reference).double().float()
    assert all(parameter.is_inference() for parameter in reference.parameters())
    assert_same_scores(causal_fixture.audit(ATTACK, ref_model=reference), causal_fixture.audit(ATTACK))


def test_float32_head_on_a_bfloat16_body_scores_as_a_bfloat16_head(causal_fixture):
    def audit_with_head_dtype(dtype):
        networks = [
            transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
            for name in (causal_fixture.target, causal_fixture.reference)
        ]
        for network in networks:
            network.lm_head.weight = torch.nn.Parameter(network.lm_head.weight.detach().to(dtype))
        return get_scores(causal_fixture.audit(ATTACK, base_model=networks[0], ref_model=networks[1]))

    assert np.corrcoef(audit_with_head_dtype(torch.float32), audit_with_head_dtype(torch.bfloat16))[0, 1] > 0.99
