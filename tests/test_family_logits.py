"""Nemotron-Labs-Diffusion, LLaDA2.2 and SDAR's mixtures against a block-by-block oracle."""

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file
from support.family_oracle import (
    BLOCK_SIZE,
    compute_family_log_probs,
    create_family_network,
    save_family_checkpoint,
    stack_experts,
)
from support.model_factory import create_sentences, open_model
from support.oracle import create_random_queries, execute_queries

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin import AuditError, Query
from mimir_dlm_plugin.testing import check_adapter

CASES = [
    ("nemotron", "bidirectional", {}),
    ("nemotron", "block_diff", {"block_size": BLOCK_SIZE}),
    ("nemotron", "autoregressive", {"shift_logits": True}),
    ("llada22", "block_diff", {}),
    ("sdar-moe", "block_diff", {}),
]


def assert_matches_oracle(model, family, paradigm, network):
    """The queries have different lengths and share one packed batch."""
    queries = create_random_queries(paradigm == "autoregressive", count=4)
    if paradigm == "autoregressive":
        queries = [Query(q.tokens, [], q.read[q.read > 0], q.readout, prefix=q.prefix) for q in queries]
    for query, actual in zip(queries, execute_queries(model, queries), strict=True):
        np.testing.assert_allclose(actual, compute_family_log_probs(family, paradigm, network, query), atol=1e-4)


@pytest.mark.parametrize(("family", "paradigm", "options"), CASES)
def test_log_probs_match_oracle(family, paradigm, options, tmp_path):
    network = create_family_network(family)
    model = open_model(save_family_checkpoint(family, network, tmp_path), **options)
    assert_matches_oracle(model, family, paradigm, network)


def test_nemotron_lora_matches_peft(tmp_path):
    network = create_family_network("nemotron")
    base = save_family_checkpoint("nemotron", network, tmp_path / "base")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj", "diffusion_head"], init_lora_weights=False)
    network = peft.get_peft_model(network, config)
    network.save_pretrained(tmp_path / "lora", save_embedding_layers=False)
    model = open_model(tmp_path / "lora", lora_base=str(base), block_size=BLOCK_SIZE)
    assert_matches_oracle(model, "nemotron", "block_diff", network)


def test_stacked_experts_load_and_survive_fine_tuning(tmp_path):
    network = create_family_network("llada22")
    base = save_family_checkpoint("llada22", network, tmp_path / "base", model_type="llada2_moe_veomni")
    stack_experts(base)
    assert load_file(base / "model.safetensors")["model.layers.0.mlp.experts.up_proj"].shape == (8, 16, 32)
    assert_matches_oracle(open_model(base), "llada22", "block_diff", network)
    dlm.finetune(base, create_sentences(4, 0), tmp_path / "tuned", epochs=2, learning_rate=1e-2, quiet=True)
    before, after = (open_model(directory).network.model.layers[0].mlp for directory in (base, tmp_path / "tuned"))
    for name in ("experts.gate_up_proj", "gate.weight"):
        assert 0 < torch.dist(before.get_parameter(name), after.get_parameter(name), torch.inf) < 0.1


@pytest.mark.parametrize("family", ["nemotron", "llada22", "sdar-moe"])
def test_family_passes_check_adapter(family, tmp_path):
    check_adapter(save_family_checkpoint(family, create_family_network(family), tmp_path), create_sentences(3, 0))


@pytest.mark.parametrize(
    ("family", "config_changes", "options", "message"),
    [
        ("nemotron", {"dlm_paradigm": "sbd"}, {}, "dlm_paradigm='sbd'"),
        ("nemotron", {"sliding_window": 8}, {}, "sliding_window=8"),
        ("nemotron", {}, {"block_size": 4, "shift_logits": True}, "only one of them"),
        ("llada22", {"expert_capacity": 1}, {}, "expert_capacity=1, .* num_experts_per_tok=2"),
        ("llada22", {}, {"block_size": 6}, "block_size=4 .* not 6"),
        ("sdar-moe", {"block_size": None}, {}, "'sdar_moe' and no block_size"),
    ],
)
def test_unsupported_settings_are_refused(family, config_changes, options, message, tmp_path):
    save_family_checkpoint(family, create_family_network(family), tmp_path, **config_changes)
    with pytest.raises(AuditError, match=message):
        open_model(tmp_path, **options)


@pytest.mark.parametrize(("name", "block_size"), [("SDAR-30B-A3B-Chat", 4), ("SDAR-30B-A3B-Chat-b16", 16)])
def test_sdar_mixture_takes_block_size_from_hub_name(name, block_size, tmp_path):
    directory = tmp_path / "JetLM" / name
    save_family_checkpoint("sdar-moe", create_family_network("sdar-moe"), directory, block_size=None)
    assert open_model(directory).traits.block_size == block_size
