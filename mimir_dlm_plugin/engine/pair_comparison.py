"""Applies a pair readout to the hidden states of two models, with both heads evaluated on the same rows."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mimir_dlm_plugin.core.query import Query
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.engine.head import Head
from mimir_dlm_plugin.packing.transfer import convert_to_array, copy_to_device
from mimir_dlm_plugin.readouts import PairReadout


@torch.no_grad()
def compare_models(
    readout: PairReadout, queries: Sequence[Query], heads: Sequence[Head], hidden_states: Sequence[list[Tensor]]
) -> list[Array]:
    """`hidden_states` has, for the target and for the reference, one tensor for each query."""
    rows = [torch.cat(tensors) for tensors in hidden_states]
    target_ids = np.concatenate([query.tokens[query.read] for query in queries])
    chunk_size = max(1, min(head.limits.max_head_rows for head in heads) // 2)
    outputs = []
    for start in range(0, len(target_ids), chunk_size):
        chunk = slice(start, start + chunk_size)
        target, reference = (
            head.compute_exact_log_probs(states[chunk]) for head, states in zip(heads, rows, strict=True)
        )
        tokens, width = copy_to_device(target_ids[chunk], target.device), min(target.shape[1], reference.shape[1])
        outputs.append(readout.compare(target[:, :width], reference[:, :width].to(target.device), tokens).clone())
    return np.split(convert_to_array(torch.cat(outputs)), np.cumsum([len(query.read) for query in queries])[:-1])
