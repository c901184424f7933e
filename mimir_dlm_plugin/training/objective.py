"""The training loss: masked diffusion, or next-token prediction for a left-to-right model."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mimir_dlm_plugin.core.document import Document, derive_seed
from mimir_dlm_plugin.core.query import Query, create_empty_indices
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.engine.windowing import Window
from mimir_dlm_plugin.models.model import Model
from mimir_dlm_plugin.packing import Batch
from mimir_dlm_plugin.packing.transfer import copy_to_device
from mimir_dlm_plugin.settings import TrainingSettings
from mimir_dlm_plugin.stock import StockAdapter
from mimir_dlm_plugin.stock.packed_model import PackedModel

# Below this rate most draws mask nothing, and the few that do get a very large weight.
_MIN_MASK_RATE = 0.02
_MAX_LOGIT_ROWS = 1024


class Objective(nn.Module):
    """The summed, weighted loss of a batch of windows. A module, so that FSDP can shard it."""

    def __init__(self, model: Model, *, gradient_checkpointing: bool = False) -> None:
        super().__init__()
        self.model, self.network = model, model.trainable_network
        self.packed_model: PackedModel | None = None
        if isinstance(model.adapter, StockAdapter) and model.adapter.packs:
            self.packed_model = model.adapter.get_packed_model(self.network)
            self.packed_model.gradient_checkpointing = gradient_checkpointing

    def forward(self, windows: list[Window], weights: list[Array]) -> Tensor:
        """`weights` has, for each window, the weight of each row that it reads."""
        model, device = self.model, self.model.weights_handle.device
        rows, sequences = [window.rows for window in windows], [window.sequence for window in windows]
        target_ids = copy_to_device(np.concatenate([window.target_ids for window in windows]), device)
        row_weights = copy_to_device(np.concatenate(weights, dtype=np.float32), device)
        groups = [slice(None)] if model.adapter.packs else [slice(index, index + 1) for index in range(len(windows))]
        batches = (Batch(sequences[group], rows[group], model.traits, device) for group in groups)
        with torch.autocast(device.type, torch.bfloat16, enabled=model.dtype == torch.bfloat16, cache_enabled=False):
            hidden_states = torch.cat([model.adapter.hidden(self.network, batch) for batch in batches])
            inputs = hidden_states, target_ids, row_weights
            if len(target_ids) <= _MAX_LOGIT_ROWS:
                return self._compute_loss(*inputs)
            # The backward pass computes each chunk's logits again, so only one chunk's exist at a time.
            chunks = zip(*(tensor.split(_MAX_LOGIT_ROWS) for tensor in inputs), strict=True)
            return torch.stack([checkpoint(self._compute_loss, *chunk, use_reentrant=False) for chunk in chunks]).sum()

    def _compute_loss(self, hidden_states: Tensor, target_ids: Tensor, row_weights: Tensor) -> Tensor:
        logits = self.model.adapter.head(self.network)(hidden_states)
        return (nn.functional.cross_entropy(logits.float(), target_ids, reduction="none") * row_weights).sum()


def reseed_copies(documents: Iterable[Document]) -> list[Document]:
    """Give each further copy of a text its own masks, as other trainers do. A seed depends only on the tokens."""
    copy_counts, reseeded = Counter[int](), []
    for document in documents:
        copy_index = copy_counts[document.seed]
        copy_counts[document.seed] += 1
        reseeded.append(
            replace(document, seed=derive_seed(document.seed, b"copy %d" % copy_index)) if copy_index else document
        )
    return reseeded


def sample_masked_example(document: Document, recipe: TrainingSettings, step: str) -> tuple[Query, float]:
    """Return one training example, and the weight of each of its masked tokens."""
    positions = document.positions
    if document.causal:
        return Query(document.tokens, create_empty_indices(), positions, is_framed=document.is_framed), 1.0
    rng = document.random(f"finetune/{step}")
    rate = rng.uniform(_MIN_MASK_RATE, 1)
    draws = rng.random(len(positions))
    mask = positions[draws <= max(rate, draws.min())]
    return Query(
        document.tokens, mask, mask, is_framed=document.is_framed
    ), 1 / rate if recipe.loss_weight == "1/t" else 1.0
