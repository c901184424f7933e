"""Half precision, which uses different kernels from float32, especially on a GPU."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.model_factory import (
    MASKED_CONFIGS,
    ORACLE_FAMILIES,
    build_checkpoint,
    create_network,
    get_stock_model_type,
    open_model,
)
from support.oracle import (
    FullDistribution,
    compute_adapter_logits,
    compute_log_probs,
    create_random_queries,
    execute_queries,
)

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin import Query
from mimir_dlm_plugin.engine.batch_limits import BatchLimits
from mimir_dlm_plugin.engine.head import Head


@pytest.mark.parametrize("family", ORACLE_FAMILIES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_engine_rounding_error_is_comparable_to_the_stock_class(family, dtype, tmp_path):
    model = open_model(build_checkpoint(family, tmp_path), dtype=dtype)
    queries = create_random_queries(model.traits.causal)
    float32_log_probs, stock_log_probs = (
        np.concatenate(
            [compute_log_probs(network, model.traits, query, family not in MASKED_CONFIGS) for query in queries]
        )
        for network in (
            create_network(get_stock_model_type(family)).to(network_dtype)
            for network_dtype in (torch.float32, model.dtype)
        )
    )
    assert (
        np.abs(np.concatenate(execute_queries(model, queries)) - float32_log_probs).mean()
        < 1.5 * np.abs(stock_log_probs - float32_log_probs).mean()
    )


@pytest.mark.parametrize("family", ["llada-moe", "llada2-moe"])
def test_mixture_of_experts_in_bfloat16_is_close_to_the_golden_logits(copy_golden, family):
    directory = copy_golden(family)
    expected = load_file(directory / "expected.safetensors")
    actual = compute_adapter_logits(open_model(directory, block_size=0, dtype="bfloat16"), expected["input_ids"])
    # Compare the median error, since rounding may route a token to another expert.
    assert (actual - expected["logits"]).abs().median() < 0.05 * expected["logits"].std()


def test_bfloat16_scores_correlate_with_float32_scores(masked_fixture):
    attacks = ["rarity", "sama", "ref", "min_k++", "informia", "its", "recall", "gradnorm"]
    float32_run, bfloat16_run = masked_fixture.audit(attacks), masked_fixture.audit(attacks, dtype="bfloat16")
    for key in float32_run.attacks:
        # The `its` attack selects its masks from attention weights, so rounding changes the masks.
        min_correlation = 0.8 if key == "its" else 0.98
        assert (
            np.corrcoef(*(np.concatenate(run.scores(key)) for run in (float32_run, bfloat16_run)))[0, 1]
            > min_correlation
        ), key


@pytest.mark.parametrize("training_options", [{}, {"lora_rank": 8}])
def test_model_fine_tuned_in_bfloat16_leaks(masked_fixture, training_options, tmp_path):
    training_options = {"epochs": 60, "learning_rate": 3e-3, "batch_size": 12, "dtype": "bfloat16"} | training_options
    dlm.finetune(masked_fixture.reference, masked_fixture.members, tmp_path, **training_options)
    run = masked_fixture.audit("rarity", base_model=tmp_path, dtype="bfloat16")
    assert run.summary().attacks["rarity"].auc.low > 0.5


def test_half_precision_keeps_the_log_softmax_in_float32(masked_fixture):
    (log_probs,) = execute_queries(
        open_model(masked_fixture.target, dtype="bfloat16"), [Query(np.arange(2, 20), [3], [3], FullDistribution())]
    )
    assert np.exp(log_probs).sum() == pytest.approx(1, abs=1e-5)


def test_half_precision_does_not_round_the_logits_that_a_pair_readout_compares(tmp_path):
    model = open_model(build_checkpoint("llada", tmp_path), dtype="bfloat16")
    device = model.weights_handle.device
    hidden_states = torch.randn(3, 32).bfloat16()
    head = Head(model.adapter.head(model.network), device, BatchLimits.for_device(device))
    expected = (hidden_states.float() @ model.network.lm_head.weight.cpu().float().T).log_softmax(-1)
    assert torch.allclose(head.compute_exact_log_probs(hidden_states).cpu(), expected, atol=1e-5)
