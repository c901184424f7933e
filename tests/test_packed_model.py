"""`PackedModel` under gradient checkpointing, against transformers' own forward pass."""

import numpy as np
import pytest
import torch
from support.model_factory import build_checkpoint, open_model

from mimir_dlm_plugin.packing import Batch, InputSequence

FAMILIES = ["llama", "qwen3", "gpt2", "gpt_neox", "roberta", "modernbert"]


def create_batch(model, lengths):
    rng = np.random.default_rng(sum(lengths))
    sequences = [InputSequence(rng.integers(2, 250, length), length) for length in lengths]
    rows = [np.arange(0, length, 2) for length in lengths]
    return sequences, Batch(sequences, rows, model.traits, torch.device("cpu"))


def compute_stock_logits(network, sequences):
    return torch.cat([network(torch.from_numpy(sequence.tokens)[None]).logits[0, ::2] for sequence in sequences])


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_under_checkpointing_equal_those_of_the_stock_class(family, tmp_path):
    model = open_model(build_checkpoint(family, tmp_path), device="cpu")
    network, (sequences, batch) = model.trainable_network, create_batch(model, [9, 9, 17])
    packed_model = model.adapter.get_packed_model(network)
    packed_model.gradient_checkpointing = True
    all_logits = model.adapter.head(network)(packed_model(batch)), compute_stock_logits(network, sequences)
    actual, expected = (
        torch.autograd.grad(logits.square().mean(), list(network.parameters()), materialize_grads=True)
        for logits in all_logits
    )
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
