"""Quantised bases. The oracle is transformers' own loading with bitsandbytes."""

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers
import trl
from support.leaks import create_texts, save_untrained_model
from support.model_factory import build_checkpoint, create_sentences, edit_config, open_model
from support.oracle import compute_adapter_logits

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin import AuditError
from mimir_dlm_plugin.checkpoint_io import dequantization
from mimir_dlm_plugin.stock import StockAdapter

INPUT_IDS = torch.arange(2, 42).view(2, 20)
TEXTS = create_sentences(4, 0), create_sentences(4, 1)


def load_quantized(directory, quantization, auto_class=transformers.AutoModelForCausalLM, **overrides):
    quant_type, _, nesting = quantization.partition("_")
    options = {"load_in_4bit": True, "bnb_4bit_quant_type": quant_type, "bnb_4bit_use_double_quant": bool(nesting)}
    config = transformers.BitsAndBytesConfig(
        **{"load_in_8bit": True} if quantization == "int8" else options | overrides
    )
    return auto_class.from_pretrained(directory, quantization_config=config, device_map="cpu", dtype=torch.float32)


def assert_same_logits(model, network):
    # In evaluation mode, bitsandbytes computes in bfloat16 on some CPUs.
    for module in network.modules():
        module.training = type(module).__name__ == "Linear4bit"
    with torch.no_grad():
        torch.testing.assert_close(
            compute_adapter_logits(model, INPUT_IDS), network(INPUT_IDS).logits, atol=1e-4, rtol=0
        )


@pytest.mark.parametrize(
    ("family", "quantization", "module_name"),
    [("llama", "nf4_double", "q_proj"), ("llama", "fp4", "q_proj"), ("gpt2", "nf4", "c_fc"), ("bert", "nf4", "query")],
)
def test_qlora_target_and_reference_use_the_rounded_base(family, quantization, module_name, tmp_path):
    base = build_checkpoint(family, tmp_path / "base")
    auto_class = transformers.AutoModelForMaskedLM if family == "bert" else transformers.AutoModelForCausalLM
    lora_config = peft.LoraConfig(r=2, target_modules=[module_name], init_lora_weights=False)
    peft_model = peft.get_peft_model(load_quantized(base, quantization, auto_class), lora_config)
    peft_model.save_pretrained(tmp_path / "lora")
    model = open_model(tmp_path / "lora", quantization=quantization)
    assert_same_logits(model, peft_model)
    with peft_model.disable_adapter():
        assert_same_logits(model.base, peft_model)
    unrounded_model = open_model(tmp_path / "lora", quantization="none")
    assert unrounded_model.base.fingerprint != model.base.fingerprint
    with pytest.raises(AssertionError):
        assert_same_logits(unrounded_model, peft_model)


@pytest.mark.parametrize(
    ("quantization", "overrides"),
    [("nf4_double", {}), ("fp4", {"llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"]}), ("int8", {})],
)
def test_quantized_checkpoint_equals_its_rounded_reference(quantization, overrides, tmp_path):
    base = build_checkpoint("llama", tmp_path / "base")
    network = load_quantized(base, quantization, **overrides)
    network.save_pretrained(tmp_path / "quantized")
    model = open_model(tmp_path / "quantized", tokenizer=base)
    assert model.quantization == quantization
    run = dlm.audit(model, *TEXTS, ref_model=base, attacks="ref", no_controls=True)
    np.testing.assert_allclose(run.attacks["ref-base"].scores, 0, atol=1e-4)
    assert_same_logits(model, network.dequantize(dtype=torch.float32) if quantization == "int8" else network)


def test_loaded_qlora_scores_equal_those_of_its_saved_adapter(tmp_path):
    base = build_checkpoint("llama", tmp_path / "base")
    lora_config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    peft_model = peft.get_peft_model(load_quantized(base, "nf4"), lora_config)
    peft_model.save_pretrained(tmp_path / "lora")
    weights = {name: tensor.clone() for name, tensor in peft_model.state_dict().items()}
    loaded_run = dlm.audit(peft_model, *TEXTS, ref_model=base, attacks="ref", no_controls=True)
    assert loaded_run.references["base"]["relation"] == "base"
    saved_run = dlm.audit(tmp_path / "lora", *TEXTS, attacks="ref", no_controls=True, quantization="nf4")
    np.testing.assert_allclose(loaded_run.attacks["ref-base"].scores, saved_run.attacks["ref-base"].scores, atol=1e-4)
    torch.testing.assert_close(peft_model.state_dict(), weights, atol=0, rtol=0)


def test_finetune_trains_a_qlora_that_peft_loads(tmp_path):
    base, members = save_untrained_model(tmp_path / "base", "causal"), create_texts(24, 1)
    options = {"lora_rank": 8, "epochs": 12, "learning_rate": 1e-2, "batch_size": 12}
    dlm.finetune(base, members, tmp_path / "lora", quantization="nf4_double", **options)
    model = open_model(tmp_path / "lora")
    assert_same_logits(model, peft.PeftModel.from_pretrained(load_quantized(base, "nf4_double"), tmp_path / "lora"))
    assert dlm.audit(tmp_path / "lora", members, create_texts(24, 2)).summary().verdict.kind == "leak"
    with pytest.raises(AuditError, match="--lora_rank"):
        dlm.finetune(base, members, tmp_path / "full", quantization="nf4")


@pytest.mark.parametrize("quantization", ["nf4_double", "fp4", None])
def test_default_audit_infers_the_base_of_a_lora_from_trl_and_finds_its_leak(quantization, tmp_path, monkeypatch):
    base, members = build_checkpoint("llama", tmp_path / "base"), create_texts(32, 1)
    options = {"num_train_epochs": 15, "learning_rate": 1e-2, "per_device_train_batch_size": 16, "bf16": False}
    trainer = trl.SFTTrainer(
        load_quantized(base, quantization) if quantization else str(base),
        trl.SFTConfig(tmp_path / "lora", use_cpu=True, gradient_checkpointing=False, report_to="none", **options),
        train_dataset=datasets.Dataset.from_dict({"text": members}),
        peft_config=peft.LoraConfig(r=8, target_modules="all-linear"),
    )
    trainer.train()
    trainer.save_model()
    arguments = {"members": members, "nonmembers": create_texts(32, 2), "out": tmp_path / "run", "save_texts": True}
    run = dlm.audit(tmp_path / "lora", **arguments)
    assert run.summary().verdict.kind == "leak"
    assert run.target["quantization"] == run.references["base"]["quantization"] == quantization
    assert dlm.audit(tmp_path / "lora", **arguments).passes_run == 0
    assert "min_k" in dlm.add(tmp_path / "run", "min_k").attacks
    (tmp_path / "run").rename(tmp_path / "interrupted")
    monkeypatch.setattr(StockAdapter, "load", lambda *arguments: pytest.fail("A model was loaded."))
    resumed_run = dlm.audit(tmp_path / "lora", query_cache=str(tmp_path / "interrupted/queries"), **arguments)
    assert resumed_run.target == run.target


def test_unsupported_quantization_is_rejected_before_loading(tmp_path, monkeypatch):
    directory = build_checkpoint("llama", tmp_path)
    edit_config(directory, quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.raises(AuditError, match="quant_method='gptq'"):
        open_model(directory)
    edit_config(directory, quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    monkeypatch.setattr(dequantization, "is_bitsandbytes_installed", lambda: False)
    with pytest.raises(AuditError, match=r"mimir-dlm-plugin\[qlora\]"):
        open_model(directory)
