"""The baselines: an unoptimized SAMA implementation, and a model's forward passes with no other work."""

import contextlib
from unittest import mock

import numpy as np
import torch

from mimir_dlm_plugin.packing import Batch
from mimir_dlm_plugin.stock import StockAdapter


@torch.no_grad()
def run_plain_sama(networks, tokenizer, texts, rates, subset_size, max_length=512):
    """Padded batches of 8, logits and losses for every position, and a loop over the subsets."""
    rng, scores = np.random.default_rng(0), []
    for start in range(0, len(texts), 8):
        batch = tokenizer(
            texts[start : start + 8], padding=True, truncation=True, max_length=max_length, return_tensors="pt"
        ).to(networks[0].device)
        ids, attention_mask, votes = batch.input_ids, batch.attention_mask.bool(), []
        ranks = (torch.rand(ids.shape, device=ids.device) + ~attention_mask).argsort(1).argsort(1)
        for rate in rates:
            is_masked, losses = ranks < (rate * attention_mask.sum(1, keepdim=True)).ceil(), []
            for network in networks:
                logits = network(
                    ids.masked_fill(is_masked, tokenizer.mask_token_id), attention_mask=attention_mask
                ).logits
                losses.append(torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten(), reduction="none"))
            loss_gaps = (losses[1] - losses[0]).view_as(ids).float().cpu()
            gaps = [row[mask].numpy() for row, mask in zip(loss_gaps, is_masked.cpu(), strict=True)]
            votes.append(
                [
                    np.mean(
                        [rng.choice(text_gaps, min(subset_size, len(text_gaps)), False).sum() > 0 for _ in range(128)]
                    )
                    for text_gaps in gaps
                ]
            )
        scores += np.average(votes, axis=0, weights=1 / np.arange(1, len(rates) + 1)).tolist()
    return scores


@contextlib.contextmanager
def record_batches():
    """Collect each batch that the engine runs."""
    batches, original_hidden = [], StockAdapter.hidden

    def record_and_run(adapter, network, batch: Batch):
        batches.append(batch)
        return original_hidden(adapter, network, batch)

    with mock.patch.object(StockAdapter, "hidden", record_and_run):
        yield batches


@torch.no_grad()
def run_bare_passes(network, batches, length):
    """The stock layers on the same tokens, and the head on as many rows. Every sequence has `length` tokens."""
    for batch in batches:
        states = network.base_model(batch.input_ids.view(-1, length))[0]
        network.lm_head(states.flatten(0, 1)[: len(batch.rows)])
