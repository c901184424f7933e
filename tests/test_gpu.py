"""Tests that require a GPU. MIMIR_DLM_TEST_DEVICE=cpu rehearses them. The other tests also use a GPU if available."""

import json
import os

import numpy as np
import pytest
import torch
import transformers
from support.assertions import assert_same_scores
from support.model_factory import (
    DECODER_CONFIG,
    MASK_ID,
    ORACLE_FAMILIES,
    build_checkpoint,
    create_tokenizer,
    open_model,
)
from support.oracle import create_random_queries, execute_queries

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.attacks.rarity import GapWithImprint
from mimir_dlm_plugin.engine.head import disable_tf32
from mimir_dlm_plugin.engine.runner import Runner
from mimir_dlm_plugin.packing.fused_attention import FlexAttention, VarlenAttention
from mimir_dlm_plugin.packing.verification import VerifiedKernel
from mimir_dlm_plugin.stock.packed_model import PackedModel

DEVICE = os.environ.get("MIMIR_DLM_TEST_DEVICE", "cuda")
pytestmark = pytest.mark.skipif(DEVICE != "cpu" and not torch.cuda.is_available(), reason="there is no GPU")
ATTACKS = ["update:passes=4", "rarity", "ref", "informia", "min_k++", "recall"]


@pytest.mark.parametrize(
    "placement", [{}, {"ref_device": "cpu"}, {"device_map": "auto"}, {"one_model_at_a_time": True}], ids=str
)
def test_gpu_scores_equal_cpu_scores(masked_fixture, placement):
    assert_same_scores(masked_fixture.audit(ATTACKS, **placement), masked_fixture.audit(ATTACKS, device="cpu"))


def test_scores_are_unchanged_when_layers_are_offloaded_to_the_cpu(masked_fixture):
    expected = masked_fixture.audit(ATTACKS, device="cpu")
    gpu_modules, cpu_modules = ("embed_tokens", "rotary_emb", "layers.0"), ("layers.1", "norm")
    device_map = (
        {f"model.{name}": "cpu" if DEVICE == "cpu" else 0 for name in gpu_modules}
        | {f"model.{name}": "cpu" for name in cpu_modules}
        | {"lm_head": "cpu"}
    )
    assert_same_scores(masked_fixture.audit(ATTACKS, device_map=json.dumps(device_map)), expected)


def test_imprint_is_accurate_when_the_caller_enabled_tf32(tf32_backend):
    torch.manual_seed(0)
    head = (torch.randn(4000, 128) / torch.arange(1, 129)) @ torch.linalg.qr(torch.randn(128, 128))[0]
    gaps = torch.randn(16, 128) @ head.T + 0.01 * torch.randn(16, 4000)

    def compute_imprints(device):
        readout = GapWithImprint().with_heads([2 * head.to(device)], [head.to(device)])
        return readout.compare(gaps.to(device, copy=True), torch.zeros_like(gaps).to(device), torch.arange(16)).cpu()

    with disable_tf32():
        np.testing.assert_allclose(compute_imprints(DEVICE), compute_imprints("cpu"), atol=0.1)


@pytest.mark.parametrize(("dtype", "max_mean_error"), [("float32", 1e-3), ("bfloat16", 0.05)])
@pytest.mark.parametrize("family", ORACLE_FAMILIES)
def test_log_probs_of_each_family_equal_those_on_the_cpu(family, dtype, max_mean_error, tmp_path):
    checkpoint = build_checkpoint(family, tmp_path, scale=0.1)
    models = open_model(checkpoint, device=DEVICE, dtype=dtype), open_model(checkpoint, device="cpu")
    queries = create_random_queries(models[0].traits.causal)
    actual, expected = (np.concatenate(execute_queries(model, queries)) for model in models)
    assert np.abs(actual - expected).mean() < max_mean_error


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_training_and_auditing_equal_those_on_the_cpu(masked_fixture, lora_rank, tmp_path):
    options = {"lora_rank": lora_rank, "learning_rate": 1e-3, "epochs": 2}
    dlm.finetune(masked_fixture.reference, masked_fixture.members, tmp_path / "gpu", device=DEVICE, **options)
    losses = json.loads((tmp_path / "gpu/finetune.json").read_text())["loss_per_epoch"]
    dlm.finetune(masked_fixture.reference, masked_fixture.members, tmp_path / "cpu", device="cpu", **options)
    assert losses == pytest.approx(json.loads((tmp_path / "cpu/finetune.json").read_text())["loss_per_epoch"], rel=0.02)
    assert_same_scores(
        *(masked_fixture.audit(ATTACKS, base_model=tmp_path / "gpu", device=device) for device in (DEVICE, "cpu"))
    )


def test_failed_allocation_is_retried_with_smaller_batches(masked_fixture, monkeypatch, caplog):
    expected, compute_hidden_states = masked_fixture.audit("ref", device="cpu"), Runner.compute_hidden_states

    def allocate_too_much_for_large_batch(self, batch):
        if batch.input_ids.shape[1] > 200:
            torch.empty(2**50, device=DEVICE)
        return compute_hidden_states(self, batch)

    monkeypatch.setattr(Runner, "compute_hidden_states", allocate_too_much_for_large_batch)
    assert_same_scores(masked_fixture.audit("ref", device=DEVICE), expected)
    assert "Out of memory" in caplog.text


@pytest.mark.skipif(DEVICE == "cpu", reason="test_kernels.py covers a CPU")
@pytest.mark.parametrize("key_head_count", [4, 2])
@pytest.mark.parametrize(
    ("owner", "pattern"),
    [
        (VarlenAttention, {}),
        (VarlenAttention, {"mask_token_id": MASK_ID}),
        (FlexAttention, {"mask_token_id": MASK_ID, "block_size": 4}),
        (PackedModel, {"mask_token_id": MASK_ID}),
    ],
)
def test_each_kernel_passes_its_comparison_with_the_plain_path(owner, pattern, key_head_count, monkeypatch, caplog):
    monkeypatch.setattr(owner, "kernel", VerifiedKernel(owner.kernel.name))
    config = transformers.LlamaConfig(**DECODER_CONFIG | {"head_dim": 64, "num_key_value_heads": key_head_count})
    model = open_model(
        transformers.LlamaForCausalLM(config).to(DEVICE, torch.bfloat16), tokenizer=create_tokenizer(), **pattern
    )
    execute_queries(
        model, create_random_queries(model.traits.causal), compile="off" if owner is VarlenAttention else "on"
    )
    assert owner.kernel.is_enabled and owner.kernel.verified_cases, caplog.text
