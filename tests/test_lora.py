"""LoRA targets, saved and loaded."""

import json

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.model_factory import build_checkpoint, create_network, create_sentences, create_tokenizer, open_model
from support.oracle import execute_queries

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin import AuditError, Query
from mimir_dlm_plugin.models.lora import attach_trained_lora
from mimir_dlm_plugin.stock import StockAdapter

TEXTS = create_sentences(4, 0), create_sentences(4, 1)


def create_peft_model(base, **settings):
    network = open_model(base).trainable_network
    network.name_or_path = str(base)
    peft_model = peft.get_peft_model(network, peft.LoraConfig(r=2, init_lora_weights=False, **settings))
    for name, weight in peft_model.named_parameters():
        if "modules_to_save" in name:
            weight.data += 0.1 * torch.randn_like(weight)
    return peft_model


@pytest.mark.parametrize("settings", [{}, {"modules_to_save": ["lm_head"]}])
def test_lora_scores_equal_those_of_the_merged_model(settings, tmp_path, monkeypatch):
    base, attacks = build_checkpoint("llama", tmp_path / "base"), ["ref", "informia"]
    peft_model = create_peft_model(base, target_modules=["q_proj", "down_proj"], **settings)
    peft_model.save_pretrained(tmp_path / "lora", save_embedding_layers=False)
    in_memory_run = dlm.audit(peft_model, *TEXTS, attacks=attacks)
    peft_model.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged_run = dlm.audit(tmp_path / "merged", *TEXTS, ref_model=base, attacks=attacks, tokenizer=base)
    load_calls, load = [], StockAdapter.load
    monkeypatch.setattr(StockAdapter, "load", lambda *arguments: load_calls.append(1) or load(*arguments))
    for reference in (None, base):
        load_calls.clear()
        saved_run = dlm.audit(tmp_path / "lora", *TEXTS, ref_model=reference, attacks=attacks, quantization="none")
        # The LoRA and its reference share one copy of the base.
        assert len(load_calls) == 1
        for run in (saved_run, in_memory_run):
            for actual, expected in zip(run.attacks.values(), merged_run.attacks.values(), strict=True):
                np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)
    assert np.abs(merged_run.attacks["ref-base"].scores).max() > 0.01


def test_prompt_tuning_and_lora_on_offloaded_layers_are_rejected(tmp_path):
    prompt_tuned_model = peft.get_peft_model(
        create_network("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    with pytest.raises(AuditError, match="not a LoRA"):
        dlm.audit(prompt_tuned_model, *TEXTS, tokenizer=create_tokenizer())
    base = open_model(build_checkpoint("llama", tmp_path))
    with pytest.raises(AuditError, match="offloads some layers"):
        attach_trained_lora(base.network.to("meta"), base.adapter, peft.LoraConfig(), {})


def save_random_lora(base, directory, target_modules):
    """Save a LoRA under the checkpoint's original module names. Return the base weights with the LoRA merged."""
    torch.manual_seed(0)
    weights, factors = {name: tensor.clone() for name, tensor in load_file(base / "model.safetensors").items()}, {}
    for name in [name for name in weights if name.split(".")[-2] in target_modules]:
        lora_a, lora_b = 0.2 * torch.randn(2, weights[name].shape[1]), 0.2 * torch.randn(len(weights[name]), 2)
        weights[name] += 2 * lora_b @ lora_a
        key_prefix = f"base_model.model.{name.removesuffix('.weight')}"
        factors |= {f"{key_prefix}.lora_A.weight": lora_a, f"{key_prefix}.lora_B.weight": lora_b}
    directory.mkdir()
    save_file(factors, directory / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 2, "lora_alpha": 4, "target_modules": target_modules}
    (directory / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": str(base)}))
    return weights


@pytest.mark.parametrize(
    ("family", "target_modules"),
    [("llada", ["q_proj", "attn_out", "ff_out"]), ("llada2-moe", ["query_key_value", "dense"])],
)
def test_lora_with_original_module_names_equals_the_merged_model(copy_golden, family, target_modules, tmp_path):
    base, merged = copy_golden(family), copy_golden(family, "merged")
    save_file(save_random_lora(base, tmp_path / "lora", target_modules), merged / "model.safetensors")
    queries = [Query(np.arange(2, 42), [3, 35], [3, 35])]
    actual, expected, base_log_probs = (
        execute_queries(open_model(directory), queries)[0] for directory in (tmp_path / "lora", merged, base)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert np.abs(actual - base_log_probs).max() > 0.01


def test_lora_with_missing_weights_or_base_model_is_rejected(tmp_path):
    base, directory = build_checkpoint("llama", tmp_path / "base"), tmp_path / "lora"
    save_random_lora(base, directory, ["q_proj"])
    factors = {name: tensor.clone() for name, tensor in load_file(directory / "adapter_model.safetensors").items()}
    save_file(
        {name: tensor for name, tensor in factors.items() if ".0." in name}, directory / "adapter_model.safetensors"
    )
    with pytest.raises(AuditError, match="2 missing"):
        dlm.audit(directory, *TEXTS, attacks="loss")
    moved_base = base.rename(tmp_path / "moved")
    with pytest.raises(AuditError, match="--lora_base"):
        dlm.audit(directory, *TEXTS, attacks="loss")
    assert open_model(directory, lora_base=str(moved_base)).base.location == str(moved_base)
