"""The engine's second moments and directional derivatives, against transformers and autograd."""

import copy
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
import transformers
from support.model_factory import (
    DECODER_CONFIG,
    MASKED_CONFIGS,
    build_checkpoint,
    create_network,
    create_tokenizer,
    get_stock_model_type,
    open_model,
)
from support.oracle import compute_log_probs, create_random_queries
from transformers.pytorch_utils import Conv1D

from mimir_dlm_plugin.derivatives import DerivativeReadout, Direction, QuerySample
from mimir_dlm_plugin.engine.batch_limits import BatchLimits
from mimir_dlm_plugin.engine.bound_query import BoundQuery
from mimir_dlm_plugin.engine.executor import QueryExecutor
from mimir_dlm_plugin.engine.second_moments import MomentCollector
from mimir_dlm_plugin.engine.windowing import build_windows
from mimir_dlm_plugin.settings import EngineSettings


@dataclass(frozen=True)
class PlainUpdate(DerivativeReadout):
    step = 0.01
    is_factored: bool

    def select_layers(self, layers):
        return layers

    def compute_direction(self, layer, update, matrix, moments):
        return Direction(update, torch.eye(layer.input_width).to(update) if self.is_factored else None)


def list_layer_matrices(network):
    """Return the matrices of the transformer layers, which exclude any that is tied to the embeddings."""
    return [module.weight for module in network.base_model.modules() if isinstance(module, torch.nn.Linear | Conv1D)]


def create_queries(causal):
    return [query for query in create_random_queries(causal, 6) if len(query.read)]


@pytest.mark.parametrize("is_factored", [False, True])
@pytest.mark.parametrize("family", ["llada", "dream", "sdar", "roberta", "distilbert", "gpt2", "gemma2"])
def test_derivative_is_proportional_to_the_oracle_derivative_along_the_update(family, is_factored, tmp_path):
    checkpoint = build_checkpoint(family, tmp_path, scale=0.1)
    target, reference = open_model(checkpoint), open_model(checkpoint)
    network = create_network(get_stock_model_type(family), scale=0.1)
    updates = [0.01 * torch.randn_like(matrix) for matrix in list_layer_matrices(network)]
    for matrix, update in zip(list_layer_matrices(reference.trainable_network), updates, strict=True):
        matrix.data -= update.to(matrix.device)
    queries = create_queries(target.traits.causal)
    readout = PlainUpdate(QuerySample(queries), is_factored)
    bound_queries = [BoundQuery(replace(query, readout=readout), (target, reference)) for query in queries]
    actual = np.concatenate(QueryExecutor(EngineSettings(no_model_check=True), None).execute_queries(bound_queries))

    def compute_shifted_log_probs(distance):
        shifted = copy.deepcopy(network)
        for matrix, update in zip(list_layer_matrices(shifted), updates, strict=True):
            matrix.data += distance * update
        rows = [compute_log_probs(shifted, target.traits, query, family not in MASKED_CONFIGS) for query in queries]
        target_ids = np.concatenate([query.tokens[query.read] for query in queries])
        return np.concatenate(rows)[np.arange(len(target_ids)), target_ids]

    expected = compute_shifted_log_probs(0.1) - compute_shifted_log_probs(-0.1)
    np.testing.assert_allclose(actual / actual.std(), expected / expected.std(), atol=0.02)
    assert 0.4 < actual.std() < 2.5


@pytest.mark.parametrize("max_sequences", [None, 1])
def test_second_moments_equal_the_diagonal_blocks_from_autograd(max_sequences, tmp_path):
    model, network = open_model(build_checkpoint("llama", tmp_path), device="cpu"), create_network("llama")
    windows = [window for query in create_queries(causal=True) for window in build_windows(query, model.traits)]
    collector = MomentCollector(model, BatchLimits.for_device(torch.device("cpu"), max_sequences))
    layers = collector.list_layers(windows[0])
    assert [layer.name for layer in layers if layer.is_head] == ["lm_head"]
    calls = {layer.name: [] for layer in layers}
    for name, records in calls.items():
        network.get_submodule(name).register_forward_hook(
            lambda _, inputs, output, records=records: records.append((inputs[0], output)) or output.retain_grad()
        )
    for window in windows:
        log_probs = network(torch.tensor(window.sequence.tokens)[None]).logits[0].log_softmax(-1)
        log_probs[window.rows, window.target_ids].sum().backward()
    for name, moments in collector.collect(windows, layers, max_block_width=24).items():
        inputs = torch.cat([inputs[0].detach() for inputs, _ in calls[name]])
        gradients = torch.cat([output.grad[0] for _, output in calls[name]])
        weights = gradients.norm(dim=1, keepdim=True)
        expected_inputs = inputs.T @ (inputs * weights) / weights.sum()
        expected_gradients = gradients.T @ gradients / sum(len(window.rows) for window in windows)
        assert moments.gradients.shape[1] == (1 if name == "lm_head" else 16)
        torch.testing.assert_close(moments.mean_input, (inputs * weights).sum(0) / weights.sum(), atol=1e-3, rtol=1e-3)
        for blocks, expected in zip(moments[:2], (expected_inputs, expected_gradients), strict=True):
            is_in_block = torch.block_diag(*torch.ones_like(blocks))
            torch.testing.assert_close(torch.block_diag(*blocks), expected * is_in_block, atol=1e-3, rtol=1e-3)
    assert all(weight.grad is None for weight in model.network.parameters())


def test_statistics_of_a_layer_at_llada_width_are_bounded():
    config = transformers.LlamaConfig(**DECODER_CONFIG | {"num_hidden_layers": 1, "intermediate_size": 12288})
    model = open_model(transformers.LlamaForCausalLM(config), tokenizer=create_tokenizer())
    windows = build_windows(create_queries(causal=True)[0], model.traits)
    collector = MomentCollector(model, BatchLimits.for_device(torch.device("cpu")))
    layers = [layer for layer in collector.list_layers(windows[0]) if layer.name.endswith("up_proj")]
    (moments,) = collector.collect(windows, layers, DerivativeReadout.max_block_width).values()
    assert moments.gradients.shape == (12, 1024, 1024)
