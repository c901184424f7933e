"""Each built-in adapter, against golden logits and through fine-tuning."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.family_oracle import create_family_network, save_family_checkpoint
from support.model_factory import (
    GOLDEN_FAMILIES,
    build_checkpoint,
    build_mdlm_checkpoint,
    create_sentences,
    open_model,
)
from support.oracle import FullDistribution, compute_adapter_logits, execute_queries
from support.parameters import collect_parameter_values
from torch.nn import functional

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin import AuditError, Query, registry
from mimir_dlm_plugin.core.traits import Hints
from mimir_dlm_plugin.testing import check_adapter


@pytest.mark.parametrize(
    ("family", "block_size", "changes"),
    [
        *((family, 0, {}) for family in GOLDEN_FAMILIES),
        ("a2d-qwen3", 8, {}),
        ("llada2-moe", 8, {}),
        ("llada-moe", 0, {"model_type": "llada"}),
        ("llada2-moe", 8, {"model_type": "llada21_moe"}),
    ],
)
def test_logits_match_the_golden_logits_of_the_original_classes(copy_golden, family, block_size, changes):
    directory = copy_golden(family, **changes)
    expected, model = load_file(directory / "expected.safetensors"), open_model(directory, block_size=block_size)
    assert (model.traits.mask_id, model.traits.shifted) == (255, family == "dream")
    actual = compute_adapter_logits(model, expected["input_ids"])
    np.testing.assert_allclose(actual, expected["logits_block8" if block_size else "logits"], atol=1e-4)


def compute_mdlm_logits(weights, token_ids):
    def apply_linear(hidden, name):
        return functional.linear(hidden, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def apply_modulated_norm(hidden, name, shift, scale):
        return functional.layer_norm(hidden, [32]) * weights[f"{name}.weight"] * (1 + scale) + shift

    time_embedding = torch.cat([torch.ones(128), torch.zeros(128)])
    conditioning = functional.silu(
        apply_linear(functional.silu(apply_linear(time_embedding, "sigma_map.mlp.0")), "sigma_map.mlp.2")
    )
    rotation = torch.polar(torch.ones(1), torch.outer(torch.arange(len(token_ids)), 10000 ** -(torch.arange(4) / 4)))[
        :, None
    ]
    hidden = weights["vocab_embed.embedding"][token_ids]
    for block in ("blocks.0", "blocks.1"):
        modulation = apply_linear(conditioning, f"{block}.adaLN_modulation").chunk(6)
        queries, keys, values = (
            apply_linear(
                apply_modulated_norm(hidden, f"{block}.norm1", modulation[0], modulation[1]), f"{block}.attn_qkv"
            )
            .view(-1, 3, 4, 8)
            .unbind(1)
        )
        queries, keys = (torch.complex(part[..., :4], part[..., 4:]) * rotation for part in (queries, keys))
        attention = (torch.einsum("ihd,jhd->hij", queries, keys.conj()).real / 8**0.5).softmax(-1)
        hidden = hidden + modulation[2] * apply_linear(
            torch.einsum("hij,jhd->ihd", attention, values).flatten(1), f"{block}.attn_out"
        )
        mlp_hidden = apply_linear(
            apply_modulated_norm(hidden, f"{block}.norm2", modulation[3], modulation[4]), f"{block}.mlp.0"
        )
        hidden = hidden + modulation[5] * apply_linear(
            functional.gelu(mlp_hidden, approximate="tanh"), f"{block}.mlp.2"
        )
    shift, scale = apply_linear(conditioning, "output_layer.adaLN_modulation").chunk(2)
    return apply_linear(apply_modulated_norm(hidden, "output_layer.norm_final", shift, scale), "output_layer.linear")[
        :, :255
    ]


def test_mdlm_matches_a_direct_computation_and_has_no_mask_column(tmp_path):
    weights = build_mdlm_checkpoint(tmp_path)
    check_adapter(tmp_path, create_sentences(3, 0), lambda input_ids: compute_mdlm_logits(weights, input_ids[0]))
    assert execute_queries(open_model(tmp_path), [Query([5, 6], [0], [0], FullDistribution())])[0].shape == (1, 255)


@pytest.mark.parametrize(
    ("family", "adapter_name"),
    [
        ("llada", "llada"),
        ("dream", "dream"),
        ("a2d-qwen3", "dllm"),
        ("llada-moe", "llada_moe"),
        ("llada2-moe", "llada2"),
        ("illada", "illada"),
        ("sdar", "sdar"),
        ("fast_dllm", "fast_dllm"),
        ("nemotron", "nemotron_diffusion"),
        ("mdlm", "mdlm"),
        ("modernbert", "masked_lm"),
        ("gpt2", "causal_lm"),
        ("declared", "declared"),
    ],
)
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_family_passes_check_adapter_and_fine_tunes_into_a_leaking_target(
    family, adapter_name, lora_rank, request, tmp_path
):
    base, tuned, texts = tmp_path / "base", tmp_path / "out", create_sentences(4, 0)
    hints = {"a2d-qwen3": {"block_size": 8}, "declared": {"mask_token_id": 255}}.get(family, {})
    if family in GOLDEN_FAMILIES:
        request.getfixturevalue("copy_golden")(family, "base")
    elif family == "nemotron":
        save_family_checkpoint(family, create_family_network(family), base)
    elif family == "mdlm":
        build_mdlm_checkpoint(base)
    else:
        build_checkpoint("qwen3" if family == "declared" else family, base)
    check_adapter(base, texts, **hints)
    dlm.finetune(base, texts, tuned, epochs=12, learning_rate=5e-3, lora_rank=lora_rank, **hints)
    run = dlm.audit(
        tuned, texts, create_sentences(2, 1), ref_model=base, attacks="ref", no_model_check=True, no_controls=True
    )
    assert run.target["family"] == adapter_name
    assert run.scores("ref-base")[0].mean() > 0.02
    assert open_model(tuned).traits == open_model(base, **hints).traits
    if not lora_rank:
        tensor_names = [
            {name for name in load_file(directory / "model.safetensors") if "inv_freq" not in name}
            for directory in (base, tuned)
        ]
        assert tensor_names[0] == tensor_names[1]


def test_every_built_in_adapter_is_tested():
    """A test declares an adapter with a parameter `adapter_name`, and asserts that its model uses that adapter."""
    assert collect_parameter_values("adapter_name") == set(registry.load_registry().adapters)


@pytest.mark.parametrize("adapter_name", ["refused"])
def test_unsupported_architecture_selects_the_rejecting_adapter(adapter_name):
    adapter = registry.load_registry().create_adapter({"model_type": "bd3lm"}, Hints())
    assert adapter.name == adapter_name
    with pytest.raises(AuditError, match="BD3-LM"):
        adapter.check()


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llada", {"scale_logits": True}, "scale_logits=True"),
        ("llada", {"block_type": "sequential"}, "block_type"),
        ("llada-moe", {"shared_expert_intermediate_size": 8}, "shared_expert"),
        ("llada2-moe", {"expert_capacity": 4}, "block_size"),
        ("llada", {"model_type": "bd3lm"}, "BD3-LM"),
        ("llada", {"model_type": "something_new"}, "No adapter supports model_type 'something_new'"),
        ("a2d-qwen3", {}, "--block_size"),
        ("a2d-qwen3", {"model_type": "sdar"}, "--block_size"),
        ("a2d-qwen3", {"model_type": "illada", "layer_norm_eps": 1e-5}, "layer_norm_eps"),
        ("a2d-qwen3", {"model_type": "illada"}, "--mask_token_id"),
        ("a2d-qwen3", {"model_type": "llama", "architectures": ["StableDiffcoderForCausalLM"]}, "--mask_token_id 5"),
        ("dream", {"mask_token_id": 126336}, "outside its 256 tokens"),
        ("dream", {"quantization_config": {"bits": 4}}, "quantised"),
        ("dream", {"transformers_weights": "adapter_model.bin"}, "transformers_weights"),
    ],
)
def test_unsupported_or_underspecified_config_is_rejected(copy_golden, forbid_weight_loading, family, changes, message):
    with pytest.raises(AuditError, match=message):
        open_model(copy_golden(family, **changes))


@pytest.mark.parametrize(("objective", "block_size"), [("mdlm", 0), ("bd3lm", 32)])
def test_dllm_block_size_is_inferred_from_the_reference_name(copy_golden, objective, block_size):
    reference = copy_golden("a2d-qwen3", f"Qwen3-0.6B-diffusion-{objective}-v0.1")
    run = dlm.audit(copy_golden("a2d-qwen3"), ["w1 w2"], ["w3 w4"], ref_model=reference, attacks="ref")
    assert run.target["block_size"] == next(iter(run.references.values()))["block_size"] == block_size
