"""The engine's results, against the oracle."""

import numpy as np
import pytest
import torch
from support.model_factory import (
    CONTEXT_LENGTH,
    MASK_ID,
    MASKED_CONFIGS,
    ORACLE_FAMILIES,
    build_checkpoint,
    create_network,
    get_stock_model_type,
    open_model,
)
from support.oracle import FullDistribution, compute_log_probs, create_random_queries, execute_queries, run_forward

from mimir_dlm_plugin import Query
from mimir_dlm_plugin.engine import executor
from mimir_dlm_plugin.engine.batch_limits import BatchLimits
from mimir_dlm_plugin.engine.head import Head
from mimir_dlm_plugin.packing import OutputHead


def assert_matches_oracle(family, model, queries, **options):
    network = create_network(get_stock_model_type(family))
    for actual, query in zip(execute_queries(model, queries, **options), queries, strict=True):
        expected = compute_log_probs(network, model.traits, query, family not in MASKED_CONFIGS)
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("family", ORACLE_FAMILIES)
def test_engine_matches_the_oracle(family, tmp_path):
    model = open_model(build_checkpoint(family, tmp_path))
    for options in ({}, {"batch_size": 1}):
        assert_matches_oracle(family, model, create_random_queries(model.traits.causal), **options)


@pytest.mark.parametrize("family", ORACLE_FAMILIES)
def test_passes_with_many_duplicate_rows_match_the_oracle(family, tmp_path):
    model = open_model(build_checkpoint(family, tmp_path))
    # With three token ids, each id occurs at many positions and each position has several ids.
    texts = np.random.default_rng(0).integers(2, 5, (6, 12))
    queries = [
        Query(text, [] if model.traits.causal else [position], [position], FullDistribution())
        for text in texts
        for position in (3, 8)
    ]
    assert_matches_oracle(family, model, queries)


@pytest.mark.parametrize("family", ["a2d-qwen2", "a2d-llama"])
@pytest.mark.parametrize("block_size", [0, 5])
def test_dllm_variants_match_the_oracle(family, block_size, tmp_path):
    model = open_model(build_checkpoint(family, tmp_path), block_size=block_size)
    assert_matches_oracle(family, model, create_random_queries(causal=False))


def test_block_model_conditions_on_a_clean_history(tmp_path):
    model, tokens = open_model(build_checkpoint("sdar", tmp_path)), np.arange(10, 22)
    (actual,) = execute_queries(model, [Query(tokens, [1, 9], [9], FullDistribution())])
    noisy_ids = np.where(np.isin(np.arange(12), [1, 9]), MASK_ID, tokens)
    with_noisy_history = run_forward(create_network("qwen3"), noisy_ids, 4).logits[0, 9].log_softmax(-1).numpy()
    assert np.abs(actual[0] - with_noisy_history).max() > 0.01


def test_block_boundaries_in_a_later_window_are_independent_of_the_positions_read(tmp_path):
    model, tokens, window_start = (
        open_model(build_checkpoint("fast_dllm", tmp_path)),
        np.arange(2, 72),
        CONTEXT_LENGTH - 1,
    )
    two_positions, one_position = execute_queries(
        model, [Query(tokens, [window_start, 60], read) for read in ([60, window_start], [60])]
    )
    assert two_positions[0] == pytest.approx(one_position[0], abs=1e-4)


def test_dream_predicts_its_first_token_from_a_start_token(tmp_path):
    model = open_model(build_checkpoint("dream", tmp_path))
    (actual,) = execute_queries(model, [Query([7, 8, 9], [0], [0])])
    logits = run_forward(create_network("qwen2"), [0, MASK_ID, 8, 9], block_size=0).logits[0, 0]
    assert actual[0] == pytest.approx(logits.log_softmax(-1)[7].item(), abs=1e-4)


def test_queries_with_identical_masked_inputs_get_separate_results(tmp_path):
    model = open_model(build_checkpoint("bert", tmp_path))
    first, second, distribution = execute_queries(
        model, [Query([5, 6], [1], [1]), Query([5, 7], [1], [1]), Query([5, 6], [1], [1], FullDistribution())]
    )
    np.testing.assert_allclose([first[0], second[0]], distribution[0, [6, 7]], atol=1e-6)


def test_masked_model_scores_a_long_text_in_disjoint_windows(tmp_path):
    model, network = open_model(build_checkpoint("roberta", tmp_path)), create_network("roberta")
    tokens, read = np.random.default_rng(0).integers(2, 250, 100), np.array([99, 0, 50, 45, 46])
    window_length = CONTEXT_LENGTH - 2
    (log_probs,) = execute_queries(model, [Query(tokens, read, read)])
    for position, actual in zip(read, log_probs, strict=True):
        start = position // window_length * window_length
        masked_in_window = read[(read >= start) & (read < start + window_length)] - start
        window = Query(tokens[start : start + window_length], masked_in_window, [position - start])
        expected = compute_log_probs(network, model.traits, window, is_decoder=False)[0, tokens[position]]
        assert actual == pytest.approx(expected, abs=1e-4)


def test_causal_model_scores_a_long_text_with_mimirs_stride(tmp_path):
    model, network = open_model(build_checkpoint("gpt2", tmp_path)), create_network("gpt2")
    tokens, stride = np.random.default_rng(0).integers(2, 250, 130), CONTEXT_LENGTH // 2
    expected = [
        run_forward(network, tokens[max(0, position // stride * stride - stride) : position])
        .logits[0, -1]
        .log_softmax(-1)[tokens[position]]
        for position in range(1, len(tokens))
    ]
    np.testing.assert_allclose(execute_queries(model, [Query(tokens, read=np.arange(1, 130))])[0], expected, atol=1e-4)


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_long_prefix_is_left_truncated_and_the_text_is_intact(family, tmp_path):
    model = open_model(build_checkpoint(family, tmp_path))
    tokens, prefix, read = np.arange(10, 40), np.arange(100, 200), np.array([0, 29])
    masked = [] if model.traits.causal else read
    truncated_prefix = prefix[-(CONTEXT_LENGTH - 30 - 2 * (family == "bert")) :]
    expected = compute_log_probs(
        create_network(family), model.traits, Query(tokens, masked, read, prefix=truncated_prefix), False
    )
    np.testing.assert_allclose(
        execute_queries(model, [Query(tokens, masked, read, FullDistribution(), prefix=prefix)])[0], expected, atol=1e-4
    )


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("is_wrapped", [True, False])
def test_head_equals_its_module_for_any_row_count(bias, is_wrapped):
    torch.manual_seed(0)
    projection = torch.nn.Linear(8, 5000, bias)
    module = OutputHead(torch.nn.Tanh(), torch.nn.Sequential(projection) if is_wrapped else projection, 4999)
    head, batches = (
        Head(module, torch.device("cpu"), BatchLimits(64, 7, 2)),
        [torch.randn(row_count, 8) for row_count in (3, 20, 1)],
    )
    with torch.no_grad():
        expected = module(torch.cat(batches)).log_softmax(-1)
        chunks = [chunk for rows in batches for chunk in head.iterate_log_probs(rows)]
    torch.testing.assert_close(torch.cat(chunks), expected)
    torch.testing.assert_close(head.compute_exact_log_probs(torch.cat(batches)), expected)


def test_hub_kernels_are_disabled(masked_fixture):
    assert not open_model(masked_fixture.target).network.use_kernels


def test_models_are_compared_without_tf32_and_the_callers_setting_is_restored(
    masked_fixture, monkeypatch, tf32_backend
):
    observed_precisions, compare_models = set(), executor.compare_models
    monkeypatch.setattr(
        executor,
        "compare_models",
        lambda *arguments: observed_precisions.add(tf32_backend.fp32_precision) or compare_models(*arguments),
    )
    masked_fixture.audit("rarity")
    assert observed_precisions == {"ieee"}
    assert tf32_backend.fp32_precision == "tf32"
