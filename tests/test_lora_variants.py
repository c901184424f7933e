"""LoRAs with added tokens, on mixtures of experts, and on a family's own class. The oracle is PEFT or a merge."""

import json
import re

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.model_factory import (
    DECODER_CONFIG,
    build_checkpoint,
    create_network,
    create_sentences,
    create_tokenizer,
    edit_config,
    open_model,
)
from support.oracle import compute_adapter_logits

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin import AuditError

INPUT_IDS = torch.arange(2, 42).view(2, 20)
TEXTS = create_sentences(4, 0), create_sentences(4, 1)


def assert_same_logits(model, network, input_ids=INPUT_IDS):
    with torch.no_grad():
        expected = network.eval()(input_ids).logits
    torch.testing.assert_close(compute_adapter_logits(model, input_ids), expected, atol=1e-4, rtol=0)


def add_random_lora(network, **settings):
    peft_model = peft.get_peft_model(network, peft.LoraConfig(r=2, **settings))
    for weight in peft_model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    return peft_model


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    ("row_count", "settings"),
    [
        (258, {}),
        (258, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (258, {"target_modules": ["embed_tokens", "lm_head"]}),
        (258, {"trainable_token_indices": [256, 257]}),
        (300, {}),
        (300, {"trainable_token_indices": [256, 257]}),
    ],
)
def test_lora_with_resized_embeddings_equals_peft(row_count, settings, is_tied, tmp_path):
    base = tmp_path / "base"
    config = transformers.LlamaConfig(**DECODER_CONFIG | {"vocab_size": 256 if row_count == 258 else 320})
    config.tie_word_embeddings, config.initializer_range = is_tied, 0.3
    transformers.LlamaForCausalLM(config).save_pretrained(base)
    tokenizer = create_tokenizer()
    tokenizer.save_pretrained(base)
    tokenizer.add_tokens(["first", "second"])
    network = transformers.AutoModelForCausalLM.from_pretrained(base)
    network.resize_token_embeddings(row_count, mean_resizing=False)
    peft_model = add_random_lora(network, **{"target_modules": ["q_proj"]} | settings)
    peft_model.save_pretrained(tmp_path / "lora", save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "lora")
    assert_same_logits(open_model(tmp_path / "lora"), peft_model, torch.tensor([[5, 256, 257, 9]]))
    run = dlm.audit(tmp_path / "lora", ["w1 first w2", "w3 w4"], ["second w5", "w6 w7"], attacks="informia")
    assert np.isfinite(run.attacks["informia"].scores).all()


def test_reference_gets_the_tokens_that_a_full_fine_tune_added(tmp_path):
    base, tokenizer = build_checkpoint("llama", tmp_path / "base"), create_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<turn>", "pad_token": "<turn>"})
    network = transformers.AutoModelForCausalLM.from_pretrained(base)
    for module in (network.resize_token_embeddings(257), network.lm_head):
        module.weight.data[256] = module.weight.data[:256].mean(0)
    network.save_pretrained(tmp_path / "tuned")
    tokenizer.save_pretrained(tmp_path / "tuned")
    texts = ["w1 w2 w3 <turn>", "<turn> w3 w4"], ["w5 w6 <turn> w8", "w6 w7"]
    run = dlm.audit(tmp_path / "tuned", *texts, ref_model=base, attacks="informia", no_controls=True)
    np.testing.assert_allclose(run.attacks["informia"].scores, 0, atol=1e-3)
    assert run.references["base"]["fingerprint"] == open_model(base).fingerprint


def save_per_module_lora(base, directory, is_target, prefix="base_model.model.", **settings):
    """Save a LoRA as PEFT does for a class whose experts are linear modules. Return the merged weights."""
    torch.manual_seed(0)
    weights, factors = {name: tensor.clone() for name, tensor in load_file(base / "model.safetensors").items()}, {}
    for name in [name for name in weights if weights[name].dim() == 2 and "layers" in name and is_target(name)]:
        lora_a, lora_b = 0.2 * torch.randn(4, weights[name].shape[1]), 0.2 * torch.randn(len(weights[name]), 4)
        weights[name] += (1.5 if settings.get("use_rslora") else 0.75) * lora_b @ lora_a
        module_name = prefix + name.removesuffix(".weight")
        factors |= {f"{module_name}.lora_A.weight": lora_a, f"{module_name}.lora_B.weight": lora_b}
    directory.mkdir()
    save_file(factors, directory / "adapter_model.safetensors")
    target_modules = sorted({name.split(".")[-3] for name in factors})
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 3, "target_modules": target_modules} | settings
    (directory / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": str(base)}))
    return weights


@pytest.mark.parametrize("family", ["llada-moe", "llada2-moe"])
@pytest.mark.parametrize(
    ("is_target", "settings"),
    [
        pytest.param(lambda name: True, {}, id="all-linear"),
        pytest.param(lambda name: "up_proj" in name, {"use_rslora": True}, id="up_proj"),
        pytest.param(
            lambda name: re.search(r"experts.[0-2].down", name),
            {"prefix": "module.base_model.model."},
            id="some experts",
        ),
    ],
)
def test_lora_on_single_experts_equals_the_merged_model(copy_golden, family, is_target, settings, tmp_path):
    base, merged = copy_golden(family), copy_golden(family, "merged")
    save_file(save_per_module_lora(base, tmp_path / "lora", is_target, **settings), merged / "model.safetensors")
    model = open_model(tmp_path / "lora")
    actual, reference, expected, expected_reference = (
        compute_adapter_logits(each, INPUT_IDS) for each in (model, model.base, open_model(merged), open_model(base))
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(reference, expected_reference, atol=1e-5, rtol=0)
    assert (actual - reference).abs().max() > 0.01


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]},
        {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    ],
)
def test_lora_on_stacked_experts_equals_peft(settings, tmp_path):
    torch.manual_seed(0)
    options = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "initializer_range": 0.3}
    transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**DECODER_CONFIG, **options)).save_pretrained(tmp_path)
    create_tokenizer().save_pretrained(tmp_path)
    peft_model = add_random_lora(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), **settings)
    peft_model.save_pretrained(tmp_path / "lora")
    for model in (open_model(tmp_path / "lora"), open_model(peft_model)):
        assert_same_logits(model, peft_model)
        with peft_model.disable_adapter():
            assert_same_logits(model.base, peft_model)


def test_loaded_model_with_several_adapters_uses_the_active_ones(tmp_path):
    peft_model = add_random_lora(create_network("llama"), target_modules=["q_proj"])
    peft_model.add_adapter("second", peft.LoraConfig(r=3, target_modules=["up_proj"], init_lora_weights=False))
    fingerprints = set()
    for names in (["default"], ["second"], ["default", "second"]):
        peft_model.base_model.set_adapter(names)
        model = open_model(peft_model, tokenizer=create_tokenizer())
        assert_same_logits(model, peft_model)
        fingerprints.add(model.fingerprint)
    assert len(fingerprints) == 3
    peft_model.save_pretrained(tmp_path, selected_adapters=["second"])
    with pytest.raises(AuditError, match=f"such as {tmp_path / 'second'}"):
        open_model(tmp_path)


class ModuleTree(transformers.PreTrainedModel):
    """Has the modules and config of a family's own class. It has no forward pass, so no audit can call one."""

    def __init__(self, directory):
        config = json.loads((directory / "config.json").read_text())
        config_class = type("Config", (transformers.PreTrainedConfig,), {"model_type": config.pop("model_type")})
        super().__init__(config_class(**config))
        for name, tensor in load_file(directory / "model.safetensors").items():
            *parent_names, module_name, attribute = name.split(".")
            parent = self
            for parent_name in parent_names:
                parent = parent._modules.setdefault(parent_name, torch.nn.Module())
            if module_name in ("wte", "embed_tokens"):
                module = torch.nn.Embedding(*tensor.shape)
            elif tensor.dim() == 2:
                module = torch.nn.Linear(*tensor.shape[::-1], bias=False)
                module.bias = getattr(parent._modules.get(module_name), "bias", None)
            else:
                module = parent._modules.get(module_name, torch.nn.Module())
            setattr(module, attribute, torch.nn.Parameter(tensor.clone()))
            parent._modules[module_name] = module


@pytest.mark.parametrize("family", ["llada", "dream", "llada-moe"])
def test_loaded_instance_of_the_authors_class_equals_its_checkpoint(copy_golden, family, tmp_path):
    directory = copy_golden(family)
    network = ModuleTree(directory)
    model = open_model(network, tokenizer=directory)
    expected_reference = compute_adapter_logits(open_model(directory), INPUT_IDS)
    torch.testing.assert_close(compute_adapter_logits(model, INPUT_IDS), expected_reference)
    assert {weight.data_ptr() for weight in model.network.parameters() if weight.dim() < 3} <= {
        weight.data_ptr() for weight in network.parameters()
    }
    peft_model = add_random_lora(network, target_modules=["q_proj", "up_proj"])
    peft_model.save_pretrained(tmp_path / "lora", save_embedding_layers=False)
    weights = {name: tensor.clone() for name, tensor in peft_model.state_dict().items()}
    model = open_model(torch.nn.DataParallel(peft_model), tokenizer=directory)
    expected = compute_adapter_logits(open_model(tmp_path / "lora", lora_base=str(directory)), INPUT_IDS)
    torch.testing.assert_close(compute_adapter_logits(model, INPUT_IDS), expected)
    torch.testing.assert_close(compute_adapter_logits(model.base, INPUT_IDS), expected_reference)
    assert (expected - expected_reference).abs().max() > 0.01
    torch.testing.assert_close(peft_model.state_dict(), weights, atol=0, rtol=0)


def test_lora_for_another_base_is_rejected_with_the_shapes(tmp_path):
    add_random_lora(create_network("llama"), target_modules=["up_proj"]).save_pretrained(tmp_path / "lora")
    base = tmp_path / "base"
    config = transformers.LlamaConfig(**DECODER_CONFIG | {"intermediate_size": 48})
    transformers.LlamaForCausalLM(config).save_pretrained(base)
    with pytest.raises(AuditError, match=r"shape \[64, 2\], expected \[48, 2\].*--lora_base"):
        dlm.audit(tmp_path / "lora", *TEXTS, lora_base=str(base), tokenizer=create_tokenizer())


@pytest.mark.parametrize("family", ["a2d-qwen2", "qwen3"])
def test_reference_inherits_the_mask_id_and_block_size(family, tmp_path):
    """dllm and dFactory add the mask token during fine-tuning, so the base names none."""
    base, target = build_checkpoint(family, tmp_path / "base"), build_checkpoint(family, tmp_path / "tuned", seed=1)
    create_tokenizer(declare_mask=False).save_pretrained(base)
    edit_config(target, mask_token_id=255, architectures=["Qwen3ForBDLM"])
    run = dlm.audit(target, *TEXTS, ref_model=base, attacks="sama:steps=1", block_size=4, no_controls=True)
    assert (run.references["base"]["mask_token_id"], run.references["base"]["block_size"]) == (255, 4)


def test_reference_of_a_lora_with_replicated_layers_is_the_original_base(tmp_path):
    base = build_checkpoint("llama", tmp_path / "base")
    network = transformers.AutoModelForCausalLM.from_pretrained(base)
    peft_model = add_random_lora(network, layer_replication=[[0, 2], [1, 2]])
    peft_model.save_pretrained(tmp_path / "lora")
    model = open_model(tmp_path / "lora")
    assert_same_logits(model, peft_model)
    assert_same_logits(model.base, transformers.AutoModelForCausalLM.from_pretrained(base))
    assert open_model(peft_model).base is None


def test_activated_lora_is_rejected():
    peft_model = add_random_lora(create_network("llama"), alora_invocation_tokens=[4], task_type="CAUSAL_LM")
    with pytest.raises(AuditError, match="alora_invocation_tokens"):
        open_model(peft_model, tokenizer=create_tokenizer())


def test_mixtral_lora_on_single_experts_equals_the_merged_model(tmp_path):
    config = transformers.MixtralConfig(**DECODER_CONFIG, num_local_experts=3, initializer_range=0.3)
    base, merged = tmp_path / "base", tmp_path / "merged"
    transformers.MixtralForCausalLM(config).save_pretrained(base)
    create_tokenizer().save_pretrained(base)
    config.save_pretrained(merged)
    weights = save_per_module_lora(base, tmp_path / "lora", lambda name: True)
    assert any(".block_sparse_moe.experts.0.w1." in name for name in weights)
    save_file(weights, merged / "model.safetensors")
    network = transformers.AutoModelForCausalLM.from_pretrained(merged)
    assert_same_logits(open_model(tmp_path / "lora"), network, INPUT_IDS[:1])
