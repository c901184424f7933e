"""Greedy decoding and the sampling estimator, against plain implementations."""

import itertools

import numpy as np
import pytest
from support.model_factory import MASKED_CONFIGS, build_checkpoint, create_network, get_stock_model_type, open_model
from support.oracle import FullDistribution, compute_log_probs, execute_queries, run_attack
from support.plain_decoder import decode_plainly

from mimir_dlm_plugin import Query
from mimir_dlm_plugin.core.texts import Passage
from mimir_dlm_plugin.engine import decoding
from mimir_dlm_plugin.extraction.exposure import Exposure
from mimir_dlm_plugin.extraction.sampling import Sampling
from mimir_dlm_plugin.extraction.spans import SpanLocator
from mimir_dlm_plugin.packing.prefix_cache import PrefixCachedBatch
from mimir_dlm_plugin.readouts import GreedyDecoding


def create_cases(traits, compute_distributions, count=6):
    """Return queries whose true tokens are the plain decoder's output, with one error at a known step or none."""
    rng, queries, expected = np.random.default_rng(0), [], []
    offset = len(traits.lead) if traits.lead or not traits.shifted else 0

    def get_group(position):
        return position if traits.causal else (position + offset) // (traits.block_size or 1000)

    for index in range(count):
        start = 1 + 2 * index
        positions, hidden = np.arange(start, start + 6), [] if traits.causal else [start + 7]
        tokens, order = decode_plainly(
            lambda tokens, remaining, hidden=hidden: compute_distributions(
                Query(tokens, [] if traits.causal else remaining + hidden, remaining, FullDistribution())
            ),
            rng.integers(2, 250, 21 + index),
            positions,
            get_group,
        )
        expected.append(6 if index % 2 else index)
        if expected[-1] < 6:
            tokens[order[expected[-1]]] ^= 1
        queries.append(Query(tokens, hidden, positions, GreedyDecoding()))
    return queries, expected


@pytest.mark.parametrize("family", ["roberta", "llada", "dream", "sdar", "fast_dllm", "mistral"])
def test_decoding_matches_the_plain_decoder_up_to_the_first_wrong_token(family, tmp_path):
    model, network = open_model(build_checkpoint(family, tmp_path)), create_network(get_stock_model_type(family))
    queries, expected = create_cases(
        model.traits, lambda query: compute_log_probs(network, model.traits, query, family not in MASKED_CONFIGS)
    )
    for batch_size in (None, 2):
        assert np.concatenate(execute_queries(model, queries, batch_size=batch_size)).tolist() == expected


def test_block_decoding_with_experts_matches_the_uncached_engine(copy_golden):
    model = open_model(copy_golden("llada2-moe"), block_size=4)
    queries, expected = create_cases(model.traits, lambda query: execute_queries(model, [query])[0], count=3)
    assert np.concatenate(execute_queries(model, queries)).tolist() == expected


def test_block_decoding_computes_the_prefix_once_and_stops_early(tmp_path, monkeypatch):
    model, token_counts = open_model(build_checkpoint("sdar", tmp_path)), []
    queries, _ = create_cases(model.traits, lambda query: execute_queries(model, [query])[0])

    def create_batch(*arguments):
        batch = PrefixCachedBatch(*arguments)
        token_counts.append(batch.input_ids.shape[1])
        return batch

    monkeypatch.setattr(decoding, "PrefixCachedBatch", create_batch)
    # Positions 11 to 16 are in three blocks of 4. Entering a block adds the clean copy of the one before it.
    execute_queries(model, queries[5:])
    assert token_counts == [12, 8, 4, 4, 4, 8]
    token_counts.clear()
    execute_queries(model, queries[:1])
    assert token_counts == [4]


def create_span(model, positions, sampler=None):
    document = model.encoder.encode(Passage(" ".join(f"w{index}" for index in range(12))), 0)
    context = "prefix" if model.traits.causal else "both"
    return SpanLocator(document, b"").create_span("window", np.array(positions), "none", context, sampler)


def test_sampling_estimate_converges_to_the_mean_over_all_orders(tmp_path):
    span, weights = create_span(open_model(build_checkpoint("llada", tmp_path)), [3, 4, 5]), {3: 0.9, 4: 0.5, 5: 0.2}

    def get_probability(position, masked):
        return weights[position] ** (len(masked) ** 2 / 4)

    def execute_query(query):
        return np.log([get_probability(position, query.masked) for position in query.read])

    orders = itertools.permutations(weights)
    expected = np.mean([np.prod([get_probability(order[i], order[i:]) for i in range(3)]) for order in orders])
    result = run_attack(Sampling(samples=5, orders=64).measure(span, "target"), execute_query)
    assert result["probability"] == pytest.approx(1 - (1 - expected) ** 5, abs=0.06)


@pytest.mark.parametrize("family", ["llada", "sdar", "fast_dllm", "llama"])
def test_candidate_scores_do_not_depend_on_which_candidate_is_true(family, tmp_path):
    """The span crosses a block boundary, so a clean copy of the true tokens would favour them."""
    model, decoy = open_model(build_checkpoint(family, tmp_path)), np.array([[30, 31, 32, 33]])
    span = create_span(model, [2, 3, 4, 5], lambda count: decoy.copy())

    def score_candidates():
        return run_attack(Exposure().score_candidates(span, "target"), lambda query: execute_queries(model, [query])[0])

    scores = score_candidates()
    span.tokens[2:6], decoy[0] = decoy[0].copy(), span.tokens[2:6].copy()
    np.testing.assert_allclose(score_candidates(), scores[::-1], atol=1e-4)
