"""A slow reference implementation of queries: the stock class's forward pass, with logits for every row."""

from dataclasses import dataclass

import numpy as np
import torch

from mimir_dlm_plugin import Query
from mimir_dlm_plugin.core.readout import TokenReadout
from mimir_dlm_plugin.engine.bound_query import BoundQuery
from mimir_dlm_plugin.engine.executor import QueryExecutor
from mimir_dlm_plugin.packing import Batch, InputSequence
from mimir_dlm_plugin.settings import EngineSettings


@dataclass(frozen=True)
class FullDistribution(TokenReadout):
    def read(self, log_probs, tokens):
        return log_probs


def create_random_queries(causal, count=14):
    rng, prefix = np.random.default_rng(0), np.arange(40, 47)
    queries = []
    for index in range(count):
        tokens = rng.integers(2, 250, [1, 2, 9, 9, 9, 17, 30][index % 7])
        read = rng.permutation(len(tokens))[: rng.integers(1, len(tokens) + 1)]
        masked = [] if causal else np.union1d(read, rng.integers(len(tokens), size=2))
        queries.append(Query(tokens, masked, read, FullDistribution(), prefix=prefix[: 7 * (index % 2)]))
    return queries


def execute_queries(model, queries, **options):
    """Return the engine's result for each query. `options` are fields of `EngineSettings`."""
    executor = QueryExecutor(EngineSettings(no_model_check=True, **options), None)
    return executor.execute_queries([BoundQuery(query, (model,)) for query in queries])


@torch.no_grad()
def compute_adapter_logits(model, input_ids):
    """Add no token and apply no shift. For a block model, equal clean and noisy copies give block-causal attention."""
    sequences = [
        InputSequence(np.tile(row, 2) if model.traits.block_size else row, len(row)) for row in input_ids.numpy()
    ]
    output_rows = [np.arange(input_ids.shape[1])] * len(input_ids)
    batch = Batch(sequences, output_rows, model.traits, model.weights_handle.device)
    hidden_states = model.adapter.hidden(model.network, batch)
    return model.adapter.head(model.network)(hidden_states).view(*input_ids.shape, -1).cpu()


@torch.no_grad()
def run_forward(network, token_ids, block_size=None, **forward_options):
    """`block_size` overrides a decoder's attention: 0 for bidirectional, otherwise block-causal."""
    mask = None
    if block_size is not None:
        block_indices = torch.arange(len(token_ids)) // (block_size or len(token_ids))
        mask = torch.where(block_indices[:, None] >= block_indices, 0.0, -torch.inf)[None, None].to(network.dtype)
    return network(torch.tensor([list(token_ids)]), attention_mask=mask, **forward_options)


def compute_log_probs(network, traits, query, is_decoder):
    """Return the distribution at each position in `query.read`. The query must fit the context."""
    prefix = [*traits.lead, *query.prefix]
    if traits.shifted and not prefix and 0 in query.read:
        prefix = [traits.start_id]
    clean_ids = np.array([*prefix, *query.tokens, *traits.tail])
    noisy_ids = clean_ids.copy()
    noisy_ids[query.masked + len(prefix)] = traits.mask_id or 0
    block_size = traits.block_size if is_decoder and not traits.causal else None
    rows = []
    for position in query.read + len(prefix):
        row, token_ids = position - traits.shifted, noisy_ids
        if traits.block_size:
            # One forward pass per block: earlier blocks are clean, and later blocks are omitted.
            start = row // traits.block_size * traits.block_size
            token_ids = np.concatenate([clean_ids[:start], noisy_ids[start : start + traits.block_size]])
        rows.append(run_forward(network, token_ids, block_size).logits[0, row].float().log_softmax(-1).numpy())
    return np.array(rows)


def run_attack(generator, execute_query):
    """Run an attack's generator to completion, with `execute_query(query)` substituted for the engine."""
    try:
        queries = next(generator)
        while True:
            queries = generator.send([np.asarray(execute_query(query)) for query in queries])
    except StopIteration as stop:
        return stop.value
